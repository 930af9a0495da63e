# Every model on frozen features, with eight trials each. Each one's best then runs with three seeds.
# The bases take their sizes from the shards, so `data.path` moves the comparison to any data.
base: cifar100-cbm
train.epochs: 10
train.validate_every: 2
search:
  trials_per_variant: 8
  retrain: [0, 1, 2]
  variants:
    # Three models have one rate to tune. A black box's train.lr trains only its probe of the concepts,
    # and the codebook model and ECBM train no head.
    blackbox: {base: cifar100-blackbox, train.lr: 0.002}
    codebook: {base: cifar100-codebook, train.head_lr: null}
    cbm: {base: cifar100-cbm}
    logitcbm: {base: cifar100-logitcbm}
    hybridcbm: {base: cifar100-hybridcbm}
    coopcbm: {base: cifar100-coopcbm}
    probcbm: {base: cifar100-probcbm}
    scbm: {base: cifar100-scbm}
    cem: {base: cifar100-cem}
    intcem: {base: cifar100-intcem}
    mixcem: {base: cifar100-mixcem}
    ecbm: {base: cifar100-ecbm, train.head_lr: null}
    eecbm: {base: cifar100-eecbm, model.intervention_rate: 0}  # as in its paper
    eecbm-sealed: {base: cifar100-eecbm-sealed}
    crbm-sealed: {base: cifar100-crbm-sealed}
  space:
    train.lr: {loguniform: [0.001, 0.006]}
    train.head_lr: {loguniform: [0.002, 0.05]}
    train.weight_decay: {loguniform: [0.03, 2]}
