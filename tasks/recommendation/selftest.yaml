# What `raytrain selftest` runs of this task: a small job with dropout, and the timed models.
settings: >-
  data.sample_users=20 model.name=neumf model.width=8 model.mlp=16,8 model.dropout=0.1
  model.negatives=2 train.batch_size=50 train.patience=0
timed:
  - {name: bpr}
