# A finding can lie at a lung's edge, so nothing is cropped, and the heart's side matters, so nothing is mirrored.
# The size and the epochs suit two cores and 2,000 images. On a GPU, raise data.image_size to 320 or more.
description: NIH's chest radiographs. Fine-tunes MobileNetV3 on the whole image at 160 pixels.
data:
  path: data/nih
  image_size: 160
  resize: squash
  interpolation: bicubic
  augment:
    shift: 0.05
    color_jitter: 0.1
backbone:
  name: mobilenetv3_large_100.ra_in1k
train:
  batch_size: 32
  epochs: 5
  lr: 0.001
  backbone_lr: 0.0005
  head_lr: 0.001
  warmup_steps: 20
  monitor: task_auroc

models:
  cbm, crbm, scbm:
    train.head_lr: 0.02
