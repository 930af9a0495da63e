# The rates and sizes are those of cifar100.yaml. The batches are smaller, for a few thousand samples.
description: Features that `conceptry embed` cached, or your own embeddings.
data:
  path: data/features
backbone:
  frozen: true  # should the shards hold images after all
train:
  batch_size: 64
  epochs: 20
  lr: 0.002
  head_lr: 0.002

models:
  cbm, crbm, scbm:
    train.head_lr: 0.02
  blackbox, cbm, scbm:
    model.hidden_size: 256
  codebook:
    model.lambda_class: 1
  ecbm:
    model.embedding_size: 128  # the global network grows with its square
  probcbm:
    model.samples: 4  # each draw costs a pass through the head
  scbm:
    model.samples: 10  # likewise
