# For graded concepts: what EE-CBM's paper leaves open, searched for a model that gains from corrections.
# No concept is corrected in training, except in the last variant, which departs from the paper.
base: features-eecbm
train.epochs: 3
train.lr: 0.001
train.head_lr: 0.003
train.monitor: last
search:
  trials_per_variant: 8
  variants:
    value: {model.gate: value, model.intervention_rate: 0}
    thresholds: {model.gate: thresholds, model.intervention_rate: 0}
    grades: {model.gate: grades, model.intervention_rate: 0}
    interventions: {}
  space:
    model.lambda_c: {loguniform: [3, 300]}
    model.lambda_mmd: {loguniform: [0.01, 10]}
    model.lambda_e: {loguniform: [0.01, 1]}
    model.feature_size: {choice: [1, 2, 4, 16]}
    model.energy_size: {choice: [4, 16]}
  objective: [max correction_gain, max task_accuracy]
