# What `raytrain selftest` runs of this task: a small job with dropout, and the timed models.
settings: >-
  data.sample_pairs=70 data.val=0.05 data.both_directions=true data.vocabulary_size=200
  data.max_length=40 model.width=16 model.layers=1 model.feedforward=16 model.heads=2
  model.dropout=0.1 train.batch_tokens=200 decode.beam=2 decode.max_ratio=0.1
compile_on_cpu: true
shards: true
timed:
  - name: transformer
    cpu: &default model.layers=4 model.width=128 model.feedforward=256 model.dropout=0.1
    cuda: *default
  - name: transformer-base
    cpu: model.name=transformer-base train.batch_tokens=256 train.log_every=2
    cuda: model.name=transformer-base train.batch_tokens=16384 data.sample_pairs=30000
