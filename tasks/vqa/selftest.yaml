# What `raytrain selftest` runs of this task: a small job with dropout, and the timed models.
settings: >-
  data.sample_videos=32 data.frame_size=16 model.width=16 model.feedforward=16
  model.video_width=16 model.penalty=0.001 train.batch_size=10
shards: true
timed:
  - {name: lrce, cpu: data.sample_videos=200, cuda: data.sample_videos=400}
