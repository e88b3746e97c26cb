task: vqa
optim.lr: loguniform(3e-4, 5e-3)         # matters most
optim.weight_decay: loguniform(1e-3, 0.3)
model.dropout: uniform(0, 0.4)           # small data sets want more
