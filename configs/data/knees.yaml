# A knee's grade lies in small details at the joint's edges, so nothing is cropped. The size and the epochs
# suit two cores. On a GPU, raise data.image_size to 224 and train.epochs to 15.
description: Cropped knee radiographs, as `shard oai` reads them from grade folders. Fine-tunes ResNet-18 at 128 pixels.
data:
  path: data/knees
  image_size: 128
  resize: squash
  interpolation: bicubic
  augment:
    flip: true  # a left knee mirrors a right one, and the concepts say medial or lateral
    shift: 0.03
backbone:
  name: resnet18.tv_in1k
train:
  batch_size: 32
  epochs: 5
  lr: 0.001
  backbone_lr: 0.0004
  head_lr: 0.003
  warmup_steps: 30

models:
  blackbox:
    model.hidden_size: 256
    model.dropout: 0.1
  scbm:
    train.head_lr: 0.02
  cbm, crbm, crbm-sealed:
    model.head_layers: 3  # the CRBM paper's head
    train.head_lr: 0.005
  crbm:
    model.residual_size: 8
    model.disentangler.name: club  # the CRBM paper's mutual-information model
  codebook:
    model.lambda_c: 10
    model.residual_size: 8
  eecbm-sealed:
    model.gate: grades
    model.feature_size: 2
    model.lambda_y: 2
    train.head_lr: 0.001
  crbm-sealed, eecbm-sealed:
    # Most healthy knees were read only in part, and the fitted head fills their gaps from the others, which
    # have more osteophytes. At full weight it then takes a third of grade 2 for healthy.
    train.class_weights: [0.7, 1, 1, 1]

tuned:
  blackbox: Chosen among seven settings that were fine-tuned.
  codebook: Chosen among five settings on frozen features, and six that were fine-tuned.
  crbm: Its head was chosen among three, on frozen features.
  crbm-sealed: Chosen among seven settings that were fine-tuned.
  eecbm-sealed: Chosen among about forty settings on frozen features, and nine that were fine-tuned.
