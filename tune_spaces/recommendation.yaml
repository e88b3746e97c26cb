# For BPR, the default model.
task: recommendation
optim.lr: loguniform(2e-3, 3e-2)
model.l2: loguniform(5e-4, 2e-2)         # matters most
model.width: choice(64, 128)
model.negatives: choice(2, 4, 8)
