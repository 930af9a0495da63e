# ResNet-34, 299 pixels and SGD, as in the EE-CBM paper.
# The epochs, batch size, rates and loss weights are this project's, and are not tuned on this data.
description: CheXpert's chest radiographs. Fine-tunes ResNet-34 on the whole image at 299 pixels.
data:
  path: data/chexpert
  image_size: 299
  resize: squash  # a finding can lie at a lung's edge
  interpolation: bilinear
backbone:
  name: resnet34.tv_in1k
train:
  optimizer: sgd
  batch_size: 64
  epochs: 10
  lr: 0.01
  head_lr: 0.01
  weight_decay: 4.0e-5
  warmup_steps: 100
  clip_norm: 10
  monitor: task_auroc  # the target is skewed

models:
  cbm, crbm, scbm, codebook:
    train.head_lr: 0.1
  intcem:
    train.clip_norm: 10
  crbm:
    model.residual_size: 8
    model.disentangler.name: club  # the CRBM paper's mutual-information model
