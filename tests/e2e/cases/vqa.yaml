task: vqa
no_dropout: model.dropout=0
learns: train.overfit=8 train.steps=80 optim.lr=0.01
