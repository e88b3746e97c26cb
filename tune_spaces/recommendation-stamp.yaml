task: recommendation
model.name: stamp
optim.lr: loguniform(5e-4, 1e-2)
model.dropout: uniform(0, 0.5)
model.width: choice(32, 64, 128)
