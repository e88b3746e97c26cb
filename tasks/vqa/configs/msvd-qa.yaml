# LRCE's published recipe for MSVD-QA, not reproduced. Give data.path.
# The paper used four GPUs and Kinetics-600 weights: --workers 4 model.video_weights=FILE.
task: vqa
data: {frame_size: 224, clip_frames: 5, scales: 3, max_words: 32, answers: 1000}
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
  batch_size: 40
  micro_batches: 4 # 10 examples at a time, as on each of the four
  epochs: 8
  eval_every: 0.3333ep
  eval_batch_size: 10
  precision: fp16
  clip_norm: 0
optim:
  lr: 5e-5
  group_lr: {video: 5e-5, text: 5e-5}
  betas: [0.9, 0.999]
  weight_decay: 0.01
  schedule: cosine_restarts
  cycle: 1ep
  cycle_growth: 2
  decay: 0.5
  warmup: 0.1ep
  floor: 0.0002 # a rate of 1e-8
