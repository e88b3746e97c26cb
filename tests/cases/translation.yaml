task: translation
settings: >-
  data.sample_pairs=70 data.val=0.05 data.both_directions=true data.vocabulary_size=200
  data.max_length=40 model.width=16 model.layers=1 model.feedforward=16 model.heads=2
  model.dropout=0.1 train.batch_tokens=200 decode.beam=2 decode.max_ratio=0.1
no_dropout: model.dropout=0
learns: train.overfit=4 train.steps=60 optim.lr=0.03
