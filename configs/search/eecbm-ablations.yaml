# The ablations of the EE-CBM paper's Table 3, with its five seeds: 20 trials.
base: cifar100-eecbm
model.intervention_rate: 0  # as in the paper
search:
  seeds: [0, 1, 2, 3, 4]
  variants:
    full: {}
    no-probability-branch: {model.probability_branch: false}
    no-energy-loss: {model.lambda_e: 0}
    no-mmd-loss: {model.lambda_mmd: 0}
  objective: max task_accuracy
