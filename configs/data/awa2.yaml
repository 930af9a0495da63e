# ResNet-34, 299 pixels and SGD, as in the EE-CBM paper.
# The epochs, batch size, rates and loss weights are this project's, and are not tuned on this data.
description: Animals with Attributes 2. Fine-tunes ResNet-34 at 299 pixels.
data:
  path: data/awa2
  image_size: 299
  interpolation: bilinear
  resize: squash
  augment:
    flip: true
backbone:
  name: resnet34.tv_in1k
train:
  optimizer: sgd
  batch_size: 64
  epochs: 30
  lr: 0.01
  head_lr: 0.01
  weight_decay: 4.0e-5
  warmup_steps: 100
  clip_norm: 10

models:
  cbm, crbm, scbm, codebook:
    train.head_lr: 0.1
  intcem:
    train.clip_norm: 10
  codebook:
    model.residual_size: 0  # with class-level concepts a vector is a class, so nothing is left for a residual
    model.lambda_class: 1
  crbm:
    model.residual_size: 16
    model.disentangler.name: club  # the CRBM paper's mutual-information model
