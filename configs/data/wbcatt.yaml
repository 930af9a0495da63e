# The settings are this project's. Only those under `tuned` were chosen on this data.
description: WBCAtt's white blood cells. Fine-tunes ResNet-18 at 224 pixels.
data:
  path: data/wbcatt
  image_size: 224
  crop_fraction: 0.875
  augment:
    flip: true
backbone:
  name: resnet18.a1_in1k
train:
  batch_size: 64
  epochs: 15
  lr: 0.002
  backbone_lr: 0.0003
  head_lr: 0.002
  warmup_steps: 50

models:
  cbm, crbm, scbm, codebook:
    train.head_lr: 0.02
  codebook:
    model.lambda_class: 1
  probcbm:
    model.samples: 4  # each draw costs a pass through the head

variants:
  codebook-128:
    description: The recipe of "Fine-tuned on WBCAtt" in docs/results.md.
    base: codebook
    data:  # a cell lies in the centre, and has no up or down
      image_size: 128
      crop_fraction: 0.6
      augment:
        vertical_flip: true
        shift: 0.04
    backbone:
      name: resnet18.tv_in1k
    train:
      epochs: 8
      lr: 0.001
      backbone_lr: 0.0004
      head_lr: 0.002
      monitor: attribute_f1
  published:
    description: The recipe of Tsutsui, Pang and Wen (2023), with ResNet-50.
    base: cbm  # they have no label loss, and no gradient leaves an independent head
    data:
      interpolation: bilinear
      augment:
        random_crop: true
        vertical_flip: true
    backbone:
      name: resnet50.tv2_in1k
      batch_norm: frozen
    model:
      lambda_c: 2.636  # 29 columns over 11 attributes, which gives the mean of their cross-entropies
    train:
      batch_size: 128
      epochs: 30
      lr: 0.0001
      backbone_lr: null
      head_lr: 0.01
      schedule: constant
      warmup_steps: 0
      monitor: attribute_f1

tuned:
  eecbm-sealed: Its sealing was chosen on frozen features.
