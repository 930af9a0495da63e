# See "CRBM" in docs/models.md.
description: A CRBM whose label depends on its concepts.
base: crbm
model:
  fitted_head: true
  joint_unknowns: true
  # The penalty's weight was chosen for a linear head, and for a residual of this size or twice it.
  head_layers: 1
  residual_size: 32
  disentangler:
    name: hsic
    weight: 0.1
train:
  head_lr: null  # the trained head is only an offset to the fitted one
  monitor: last  # earlier epochs can be as accurate, and leak more
