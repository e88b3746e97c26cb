task: vqa
no_dropout: ""
learns: train.overfit=8 train.steps=80 optim.lr=0.01
