task: vqa
settings: >-
  data.sample_videos=32 data.frame_size=16 model.width=16 model.feedforward=16
  model.video_width=16 model.penalty=0.001 train.batch_size=10
no_dropout: model.dropout=0
learns: train.overfit=8 train.steps=80 optim.lr=0.01
