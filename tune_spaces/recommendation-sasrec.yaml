task: recommendation
model.name: sasrec
optim.lr: loguniform(5e-4, 6e-3)
model.dropout: uniform(0.1, 0.6)         # sparse data wants the high end
model.layers: int(1, 3)
model.heads: choice(1, 2, 4)
