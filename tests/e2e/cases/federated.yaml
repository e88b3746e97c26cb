task: federated
no_dropout: ""
learns: train.overfit=20 train.steps=60 optim.lr=0.2
