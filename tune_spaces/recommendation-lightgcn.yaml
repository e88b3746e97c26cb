task: recommendation
model.name: lightgcn
optim.lr: loguniform(5e-3, 5e-2)
model.l2: loguniform(1e-4, 1e-2)
model.layers: int(1, 4)                  # each costs a pass over the graph
