task: recommendation
model.name: neumf
optim.lr: loguniform(5e-4, 1e-2)
model.dropout: uniform(0, 0.4)
model.negatives: choice(1, 2, 4)
