task: federated
settings: >-
  data.sample_examples=200 model.name=cnn model.width=16 model.dropout=0.1 train.batch_size=6
  federated.algorithm=episode_mem federated.clients=5 federated.sampled=2 federated.local_steps=2
  federated.loss=cross_entropy
no_dropout: model.dropout=0
learns: train.overfit=20 train.steps=60 optim.lr=0.2
