# What `raytrain selftest` runs of this task: a small job with dropout, and the timed models.
settings: >-
  data.sample_examples=200 model.name=cnn model.width=16 model.dropout=0.1 train.batch_size=6
  federated.algorithm=episode_mem federated.clients=5 federated.sampled=2 federated.local_steps=2
  federated.loss=cross_entropy
refuses: [fp16]
timed:
  - {name: mlp}
