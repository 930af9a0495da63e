# A finding can lie at a lung's edge, so nothing is cropped, and the heart's side matters, so nothing is mirrored.
# The size and the epochs suit two cores and 2,000 images. On a GPU, raise data.image_size to 320 or more.
description: NIH's chest radiographs. Fine-tunes ResNet-18 on the whole image at 160 pixels.
data:
  path: data/nih
  image_size: 160
  resize: squash
  interpolation: bicubic
  augment:
    shift: 0.05
    color_jitter: 0.1
backbone:
  name: resnet18.tv_in1k
train:
  batch_size: 32
  epochs: 5
  lr: 0.001
  backbone_lr: 0.0002
  head_lr: 0.001
  warmup_steps: 20
  monitor: task_auroc

models:
  cbm, crbm, scbm:
    train.head_lr: 0.02

tuned:
  codebook: The best of three recipes, on 1,860 of the images and on CheXpert's training images.
