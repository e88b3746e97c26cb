task: recommendation
model.name: gru4rec
optim.lr: loguniform(1e-3, 1e-2)
model.dropout: uniform(0.1, 0.6)
model.hidden: choice(64, 128, 256)
