# The 20 superclasses are the concepts, so concepts alone cap the accuracy at 0.2.
# The backbone is frozen: `conceptry embed --image-size 128` makes every epoch far cheaper.
description: CIFAR-100. Reads a frozen ResNet-18 at 128 pixels.
data:
  path: data/cifar100
  image_size: 128
  crop_fraction: 1
  interpolation: bilinear
backbone:
  name: resnet18.a1_in1k
  frozen: true
train:
  batch_size: 256
  epochs: 10
  lr: 0.002
  head_lr: 0.002

models:
  cbm, crbm, scbm, codebook:
    train.head_lr: 0.02
  cbm, crbm:
    train.epochs: 20
  blackbox, cbm, coopcbm, crbm, probcbm, scbm:
    model.hidden_size: 256
  codebook:
    model.hidden_size: 1024
    model.residual_size: 0  # the class branch does the residual's work
    model.lambda_class: 1
    train.epochs: 12
    train.lr: 0.0017
    train.weight_decay: 1.3
  crbm:
    model.residual_size: 32
  crbm-sealed:
    model.residual_size: 64
    model.dropout: 0.3
    train.epochs: 15
    train.lr: 0.004
    train.head_lr: 0.02
    train.weight_decay: 0.5
  ecbm:
    model.embedding_size: 128  # the global network grows with its square
    train.epochs: 6
  eecbm-sealed:
    # With one concept present in each image the gates suffice, and a disentangler only cost accuracy.
    model.fitted_head: false
  probcbm:
    model.samples: 4  # each draw costs a pass through the head
  scbm:
    model.samples: 10  # likewise

tuned:
  codebook: Close to the winner of `conceptry search codebook`.
  crbm-sealed: Its sealing was chosen among a few settings.
  eecbm-sealed: Its sealing was chosen among a few settings.
