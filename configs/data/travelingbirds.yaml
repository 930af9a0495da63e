# ResNet-34, 299 pixels and SGD, as in the EE-CBM paper. The images are prepared as by Koh et al.
# The epochs, batch size, rates and loss weights are this project's, and are not tuned on this data.
description: TravelingBirds. Fine-tunes ResNet-34 at 299 pixels.
data:
  path: data/travelingbirds
  exclusive_groups: false  # the literature's 112 concepts are independent
  image_size: 299
  interpolation: bilinear
  resize: pad
  augment:
    crop_scale: 0.08
    flip: true
    color_jitter: 0.125
backbone:
  name: resnet34.tv_in1k
  mean: [0.5, 0.5, 0.5]
  std: [2, 2, 2]
train:
  optimizer: sgd
  batch_size: 64
  epochs: 100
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
