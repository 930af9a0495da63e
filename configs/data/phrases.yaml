# See docs/phrases.md. There may be a thousand concepts, so the models that grow fastest with them are cut down.
description: The cached features and concepts of `conceptry annotate`. Its CBM has a sparse head.
data:
  path: data/phrases
train:
  batch_size: 64
  epochs: 20
  lr: 0.002

models:
  cbm:
    model.head_concepts: 5
    train.monitor: last  # the head is fixed, so the best concepts are the latest
  cbm-fuzzy:
    model.head_concepts: null  # a sparse head is fitted, so it cannot learn jointly
    train.monitor: task_accuracy
  codebook:
    model.lambda_class: 1
  ecbm:
    model.embedding_size: 128
  probcbm:
    model.samples: 4
  scbm:
    model.covariance: global
    model.samples: 10
