task: recommendation
settings: >-
  data.sample_users=20 model.name=neumf model.width=8 model.mlp=16,8 model.dropout=0.1
  model.negatives=2 train.batch_size=50 train.patience=0
no_dropout: model.dropout=0
learns: train.overfit=20 train.steps=60 optim.lr=0.03
