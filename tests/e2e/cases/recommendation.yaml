task: recommendation
no_dropout: model.dropout=0
learns: train.overfit=20 train.steps=60 optim.lr=0.03
