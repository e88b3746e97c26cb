task: recommendation
model.name: multivae
optim.lr: loguniform(3e-4, 5e-3)
model.dropout: uniform(0.2, 0.8)         # of the input
model.width: choice(32, 64, 128, 200)
