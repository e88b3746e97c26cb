# RecBole's training settings, for bpr, neumf, lightgcn and multivae:
#   raytrain submit --config recommendation/recbole model.name=neumf data.path=ml-100k
# For RecBole's steps, add model.l2=1e-5 to lightgcn, and train.batch_size=1024 to neumf, where
# RecBole counts the negatives into the batch.
task: recommendation
data:
  dedupe: none
model:
  negatives: 1
  l2: 0
  noise: 0.01
  anneal: 200000
train:
  batch_size: 2048
  epochs: 300
  monitor: val/mrr_at_10
  patience: 11
optim:
  name: adam
  lr: 0.001
