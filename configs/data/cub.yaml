description: CUB's birds. Fine-tunes ResNet-18 at 224 pixels, which is small enough to try on a CPU.
data:
  path: data/cub
  exclusive_groups: false  # the literature's 112 concepts are independent
  image_size: 224
  crop_fraction: 0.875
  augment:
    crop_scale: 0.5
    flip: true
backbone:
  name: resnet18.a1_in1k
model:
  lambda_c: 10
train:
  batch_size: 32
  epochs: 12
  lr: 0.001
  backbone_lr: 0.0003
  head_lr: 0.001
  warmup_steps: 10

models:
  cbm, crbm, scbm, codebook:
    train.head_lr: 0.01
  codebook, eecbm:
    train.epochs: 20
    train.backbone_lr: 0.0005
  codebook:
    model.residual_size: 0  # with class-level concepts a vector is a class, so nothing is left for a residual
    model.lambda_class: 1
  crbm:
    model.residual_size: 16
    model.disentangler.name: club  # the CRBM paper's mutual-information model
  eecbm:
    train.head_lr: 0.0003
  ecbm:
    model.embedding_size: 128  # the global network grows with its square

tuned:
  eecbm: The best of three recipes, on 16 classes.
  eecbm-sealed: Its sealing was chosen on frozen features of 16 classes.
