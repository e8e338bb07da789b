# What each preset changes from the defaults in config.py, which are the paper's.
paper: {}

small: &small
  model:
    backbone: vit_small_patch14_dinov2.lvd142m
    features: [2, 5, 8, 11]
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
    labelled: {zoom: [0.6, 1.6], jitter: 0.5, greyscale: 0, blur: 0, cutout: false}
    # The teacher sees a close-up, and the student the same from further away.
    weak_zoom: [1.1, 1.9]
    strong: {zoom: [0.55, 0.95], translate: 0, rotate: 0, shear: 0, greyscale: 0.1, blur: 0.2, cutout: false}
  loss: {iou_aware: true, matches: 4, hints: 40, unlabeled: 1, pseudo: supervised}
  teacher: {turnovers: 10, cosine: false, average_supervised: true, temperature: 0.5, pivot: 0.4}
  optimizer: &optimizer
    learning_rate: 4.0e-4
    muon_rate: 2.5
    backbone_rate: 0
    offset_rate: 1
    warmup_steps: 30
    decay_from: 0.6
    decay: linear
  schedule: &schedule
    supervised_batch: 4
    labelled_batch: 2
    unlabeled_batch: 2
    supervised_share: 0.5
    least_epochs: 30
    evaluations: 3
    patience: null

default:
  <<: *small
  image: {size: 448, max_size: null}
  optimizer: {<<: *optimizer, backbone_rate: 0.1, layer_decay: 0.8, warmup_steps: 100}
  schedule: {<<: *schedule, supervised_batch: 16, labelled_batch: 8, unlabeled_batch: 8}
