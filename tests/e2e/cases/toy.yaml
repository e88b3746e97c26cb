task: toy
settings: model.batch_norm=true
no_dropout: model.dropout=0 model.batch_norm=false
learns: train.steps=60
