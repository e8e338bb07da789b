preset: small
data: ../data
val: null
unlabeled:
- ../unlabeled
label_count: null
holdout: 0.15
seed: 0
init: null
backbone_weights: random
steps: 8
time: null
supervised_only: false
device: cpu
precision: fp32
model:
  backbone: test_resnet
  features:
  - 0
  - 1
  dilation: false
  width: 32
  feedforward: 8
  heads: 1
  levels: 2
  points: 1
  encoder_layers: 0
  decoder_layers: 1
  queries: 4
  dropout: 0.0
  refine_boxes: true
  two_stage: true
  token_queries: true
  rivalry: true
image:
  size: 32
  max_size: null
  multiple: 32
views:
  flip: 0.5
  smallest: 0.6
  labelled:
    zoom:
    - 0.6
    - 1.6
    translate: 0.0
    rotate: 0.0
    shear: 0.0
    warp_probability: 0.3
    jitter: 0.5
    greyscale: 0.0
    blur: 0.0
    cutout: false
  weak_zoom:
  - 1.1
  - 1.9
  strong:
    zoom:
    - 0.55
    - 0.95
    translate: 0.0
    rotate: 0.0
    shear: 0.0
    warp_probability: 0.3
    jitter: 0.8
    greyscale: 0.1
    blur: 0.2
    cutout: false
loss:
  classes: 2.0
  l1: 5.0
  giou: 2.0
  iou_aware: true
  matches: 4
  hints: 2
  unlabeled: 1.0
  pseudo: supervised
teacher:
  keep_rate: null
  turnovers: 10.0
  cosine: false
  average_supervised: true
  temperature: 0.5
  pivot: 0.4
  nms: null
  threshold: null
optimizer:
  learning_rate: 0.01
  muon_rate: 2.5
  backbone_rate: 0.0
  layer_decay: 1.0
  offset_rate: 1.0
  weight_decay: 0.0001
  clip: 0.1
  warmup_steps: 0
  decay_from: 0.6
  decay: linear
schedule:
  supervised_batch: 4
  labelled_batch: 2
  unlabeled_batch: 2
  supervised_share: 0.5
  least_epochs: 30.0
  supervised_epochs: 2000.0
  unlabeled_epochs: 50.0
  evaluations: 1
  patience: null
