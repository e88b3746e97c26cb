# BPR on LightGCN's split of Gowalla. Chosen on a tenth of its training rows, which validate.
#   raytrain submit --config recommendation/gowalla-bpr data.path=gowalla
task: recommendation
model:
  name: bpr
  negatives: 8
  l2: 0.001
train:
  batch_size: 32768
  epochs: 50
  eval_every: 10ep
  patience: 0
optim:
  lr: 0.02
  schedule: linear
eval:
  k: [10, 20]
