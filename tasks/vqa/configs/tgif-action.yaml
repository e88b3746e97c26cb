# LRCE's published recipe for TGIF-QA's actions, not reproduced. Give data.path.
# The paper used four GPUs and Kinetics-600 weights: --workers 4 model.video_weights=FILE.
task: vqa
data: {subset: action, frame_size: 224, clip_frames: 5, scales: 3, max_words: 40, answers: 1000}
model:
  video_encoder: swin3d_b
  text_encoder: google-bert/bert-base-uncased
  width: 768
  layers: 12
  heads: 12
  feedforward: 3072
  dropout: 0.1
  penalty: 0.001
train:
  batch_size: 64
  micro_batches: 4 # 16 examples at a time, as on each of the four
  epochs: 10
  eval_every: 0.3333ep
  eval_batch_size: 16
  precision: fp16
  clip_norm: 0
optim:
  lr: 3e-5
  group_lr: {video: 3e-5, text: 3e-5}
  betas: [0.9, 0.999]
  weight_decay: 0.01
  schedule: cosine_restarts
  cycle: 1ep
  cycle_growth: 2
  decay: 1
  warmup: 0.1ep
  floor: 0.00033 # a rate of 1e-8
