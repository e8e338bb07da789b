# What each preset changes from the defaults in config.py, which are the paper's.
paper: {}

small: &small
  model: &model
    backbone: vit_small_patch14_dinov2.lvd142m
    features: [2, 5, 8, 11]
    width: 128
    feedforward: 384
    heads: 4
    mixing: 2
    encoder_layers: 0
    decoder_layers: 3
    queries: 100
    dropout: 0
    refine_boxes: true
    two_stage: true
    token_queries: true
    rivalry: true
  image: {size: 224, max_size: null}
  views:
    labelled: {zoom: [0.6, 1.6], mosaic: 0.4, jitter: 0.5, greyscale: 0, blur: 0, cutout: false}
    strong:
      {zoom: [0.55, 1.3], mosaic: 0.5, translate: 0, rotate: 0, shear: 0, greyscale: 0.1, blur: 0.2, cutout: false}
    hidden_features: 0.2
  loss: {iou_aware: true, matches: 4, hints: 40, unlabeled: 2, pseudo: supervised, doubt: 2}
  teacher: {turnovers: 10, cosine: false, average_supervised: true, temperature: 0.4, pivot: 0.35, class_means: 0.5}
  optimizer: &optimizer
    learning_rate: 4.0e-4
    soap_rate: 3
    backbone_rate: 0
    offset_rate: 1
    warmup_steps: 30
    decay_from: 0.4
    decay: linear
  schedule: &schedule
    supervised_batch: 4
    labelled_batch: 4
    unlabeled_batch: 4
    supervised_share: 0.4
    least_epochs: 20
    least_steps: 200
    evaluations: 3
    patience: null

default:
  <<: *small
  model: {<<: *model, width: 256, feedforward: 1024, heads: 8}
  image: {size: 448, max_size: null}
  optimizer: {<<: *optimizer, muon_rate: 2.5, backbone_rate: 0.1, layer_decay: 0.8, warmup_steps: 100}
  schedule: {<<: *schedule, supervised_batch: 16, labelled_batch: 16, unlabeled_batch: 16}
