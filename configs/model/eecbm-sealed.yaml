# See "The sealed EE-CBM" in docs/models.md.
description: An EE-CBM whose label depends on its concepts.
base: eecbm
model:
  context: false
  gate: thresholds  # of the gates for each grade, one is always open
  intervention_rate: 1
  fitted_head: true
  unknown_hsic: 0.1
train:
  monitor: last  # earlier epochs can be as accurate, and leak more
