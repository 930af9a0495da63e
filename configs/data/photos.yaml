# Nothing is cropped or mirrored, since a concept may lie at the edge, or tell left from right.
# The rates are those of wbcatt.yaml. The batches are smaller and the epochs more, for a few thousand images.
description: Your own photographs. Fine-tunes ResNet-18 on the whole image at 224 pixels, never mirrored.
data:
  path: data/photos
  image_size: 224
  resize: squash
backbone:
  name: resnet18.a1_in1k
train:
  batch_size: 32
  epochs: 20
  lr: 0.002
  backbone_lr: 0.0003
  head_lr: 0.002
  warmup_steps: 10

models:
  cbm, crbm, scbm:
    train.head_lr: 0.02
  codebook:
    model.lambda_class: 1
