description: scikit-learn's handwritten digits. Trains a tiny network at 8 pixels, with no download.
data:
  path: builtin:digits
  image_size: 8
backbone:
  name: tiny
  pretrained: false
train:
  batch_size: 64
  epochs: 30
  lr: 0.003
  head_lr: 0.03
  adam_eps: 1.0e-4  # keeps runs on different numbers of ranks within rounding of each other
  checkpoint_every: 200

models:
  codebook, coopcbm, crbm:
    model.hidden_size: 64
  codebook:
    model.residual_size: 16
    model.head_penalty: 1.0e-4
    train.weight_decay: 0.5
  crbm:
    model.residual_size: 16
    # CLUB's critic learns at the head's rate, and would amplify rounding tenfold with less.
    train.adam_eps: 1.0e-3
  ecbm:
    model.embedding_size: 32
  eecbm-sealed:
    train.head_lr: 0.003
  probcbm:
    model.hidden_size: 0
    model.class_embedding_size: 32
    model.samples: 8  # fewer than the paper draws
    train.head_lr: 0.003
  scbm:
    model.samples: 20

tuned:
  eecbm-sealed: Its sealing was chosen among a few settings.
