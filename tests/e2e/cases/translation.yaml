task: translation
no_dropout: ""
learns: train.overfit=4 train.steps=60 optim.lr=0.03
