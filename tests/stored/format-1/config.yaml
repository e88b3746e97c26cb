task: vqa
seed: 0
data:
  path: /srv/example/data
  seed: 0
  val: 0.1
  test: 0.1
  subset: null
  on_bad: error
  encoding: null
  first_choice: null
  frame_size: 16
  clip_frames: 5
  scales:
  - 3
  max_words: 40
  answers: 1000
  frames: normal
  sample_videos: 1200
model:
  name: lrce
  head: auto
  width: 8
  layers: 1
  heads: 2
  feedforward: 8
  text_layers: 1
  video_width: 8
  dropout: 0.1
  choice_loss: cross_entropy
  penalty: 0.0
train:
  batch_size: 6
  micro_batches: 1
  epochs: 12.0
  steps: 6
  eval_every: 1ep
  eval_batch_size: null
  log_every: 1
  patience: 0
  monitor: val/accuracy
  mode: max
  deterministic: false
  precision: fp32
  clip_norm: 1.0
  overfit: 0
  init_from: null
  device: auto
  threads: 1
  timeout: 1800.0
  restarts: 3
optim:
  name: adamw
  lr: 0.002
  group_lr: {}
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.98
  momentum: 0.9
  schedule: constant
  warmup: 1ep
  horizon: null
  floor: 0.02
  cycle: 1ep
  cycle_growth: 2.0
  decay: 0.5
  plateau_patience: 3
checkpoint:
  every: 1ep
  minutes: 10.0
  keep: 1
tracking:
  tensorboard: false
