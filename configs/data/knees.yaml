# A knee's grade lies in small details at the joint's edges, so nothing is cropped. The size and the epochs
# suit two cores, and the rates are not tuned. On a GPU, raise data.image_size to 224 and train.epochs to 15.
description: Cropped knee radiographs, as `shard oai` reads them from grade folders. Fine-tunes MobileNetV3 at 128 pixels.
data:
  path: data/knees
  image_size: 128
  resize: squash
  interpolation: bicubic
  augment:
    flip: true  # a left knee mirrors a right one, and the concepts say medial or lateral
    shift: 0.03
backbone:
  name: mobilenetv3_large_100.ra_in1k
train:
  batch_size: 32
  epochs: 5
  lr: 0.001
  head_lr: 0.003
  warmup_steps: 30

models:
  cbm, crbm, scbm:
    train.head_lr: 0.02
  crbm:
    model.residual_size: 8
    model.disentangler.name: club  # the CRBM paper's mutual-information model
