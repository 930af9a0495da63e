# Shifts of up to 10% as by Koh et al.
# The backbone and all of `train` are this project's, and are not tuned on this data.
description: The Osteoarthritis Initiative's knee radiographs. Fine-tunes ResNet-18 at 512 pixels.
data:
  path: data/oai
  image_size: 512
  crop_fraction: 1
  interpolation: bilinear
  augment:
    shift: 0.1
backbone:
  name: resnet18.a1_in1k
  mean: [0, 0, 0]  # the pixels are z-scores already
  std: [1, 1, 1]
train:
  batch_size: 32
  epochs: 30
  lr: 0.0005
  head_lr: 0.0005
  warmup_steps: 100

models:
  cbm, crbm, scbm, codebook:
    train.head_lr: 0.005
  cbm, crbm:
    model.head_layers: 3  # the CRBM paper's head
  crbm:
    model.residual_size: 8
    model.disentangler.name: club  # the CRBM paper's mutual-information model
