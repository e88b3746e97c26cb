# Frozen DINOv2-small and MiniLM, which a CPU can train. Give data.path.
# The settings were chosen on VQA-RAD's validation split.
task: vqa
model:
  video_encoder: facebook/dinov2-small
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  freeze_video: true
  freeze_text: true
  grid: 4
  width: 128
  feedforward: 256
train: {epochs: 30, eval_every: 3ep}
optim.lr: 1e-3
checkpoint: {every: 15ep, keep: 1} # each holds the encoders too
