# LightGCN on its own split of Gowalla. Chosen on a tenth of its training rows, which validate.
#   raytrain submit --config recommendation/gowalla-lightgcn data.path=gowalla
task: recommendation
model:
  name: lightgcn
  width: 128
  layers: 3
  negatives: 8
  l2: 0.0001
train:
  batch_size: 32768
  epochs: 80
  eval_every: 20ep
  patience: 0
optim:
  lr: 0.05
  schedule: linear
eval:
  k: [10, 20]
