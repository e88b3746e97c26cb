task: translation
model.name: hybrid
optim.lr: loguniform(3e-4, 3e-3)         # its attention is unscaled, so high rates diverge
model.dropout: uniform(0, 0.3)
model.label_smoothing: uniform(0, 0.2)
