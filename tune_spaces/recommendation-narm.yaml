task: recommendation
model.name: narm
optim.lr: loguniform(1e-3, 1e-2)
model.dropout: uniform(0.2, 0.7)
model.hidden: choice(64, 128, 256)
