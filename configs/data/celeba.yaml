# ResNet-34 and SGD, as in the EE-CBM paper, on the 64-pixel images of CEM's task.
# The epochs, batch size, rates and loss weights are this project's, and are not tuned on this data.
description: CelebA, with CEM's task. Fine-tunes ResNet-34 at 64 pixels.
data:
  path: data/celeba
  image_size: 64
  crop_fraction: 1
  interpolation: bilinear
backbone:
  name: resnet34.tv_in1k
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
train:
  optimizer: sgd
  batch_size: 128
  epochs: 50
  lr: 0.01
  head_lr: 0.01
  weight_decay: 4.0e-5
  warmup_steps: 100
  clip_norm: 10

models:
  cbm-bool, cbm-fuzzy, crbm, codebook:
    train.head_lr: 0.1
  # With 176 classes from six concepts, a head needs large weights, which SGD reaches only at these rates.
  cbm:
    train.head_lr: 1
  scbm:
    train.head_lr: 3
  intcem:
    train.head_lr: 0.3
    train.clip_norm: 10
  codebook:
    model.lambda_c: 3  # a backbone that is fine-tuned gains from more than the default
    model.lambda_class: 1
  crbm:
    model.residual_size: 8
    model.disentangler.name: club  # the CRBM paper's mutual-information model
  crbm-sealed, eecbm-sealed:
    model.head_penalty: 1  # many classes are rare, and a sure head would pick those on unsure concepts
  crbm-sealed:
    train.head_lr: 0.01
    train.monitor: task_accuracy

variants:
  # Their rate and their stop watch the whole validation loss, and these the label's.
  published:
    description: The recipe of Espinosa Zarlenga et al. (2022) for CEM. Set model.name for its baselines.
    base: cem
    model:
      lambda_c: 1
    train:
      batch_size: 512
      epochs: 200
      lr: 0.005
      head_lr: null
      schedule: plateau
      warmup_steps: 0
      clip_norm: null
      monitor: task_loss
      patience: 15

tuned:
  cbm: Its head's rate was chosen among three, on frozen features.
  scbm: Its head's rate was chosen among two, on frozen features.
  intcem: Its head's rate was chosen among three, on frozen features.
