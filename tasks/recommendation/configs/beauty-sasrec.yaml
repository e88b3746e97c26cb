# SASRec on S3-Rec's Amazon Beauty, by leave-one-out over all items that the user does not have.
# Chosen on the validation split.
#   raytrain submit --config recommendation/beauty-sasrec data.path=Beauty.txt
task: recommendation
model:
  name: sasrec
  loss: sampled_softmax
  dropout: 0.5
train:
  epochs: 25
  eval_every: 5ep
  patience: 0
optim:
  lr: 0.002
  warmup: 200
  schedule: linear
eval:
  exclude_seen: true
  k: [10, 20]
