# RecBole's training settings, for bpr, neumf, lightgcn and multivae:
#   raytrain submit --config recommendation/recbole model.name=neumf data.path=ml-100k
# RecBole's LightGCN also has an L2 weight of 1e-5, which this file does not set.
task: recommendation
data:
  dedupe: none
model:
  negatives: 1
  l2: 0
train:
  batch_size: 2048
  epochs: 300
  monitor: val/mrr_at_10
  patience: 11
optim:
  name: adam
  lr: 0.001
