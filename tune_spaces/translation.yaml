# For the default Transformer.
task: translation
optim.lr: loguniform(1e-3, 8e-3)
optim.warmup: choice(0.25ep, 0.5ep, 1ep)
model.dropout: uniform(0, 0.3)           # long runs on small corpora want the high end
model.label_smoothing: uniform(0, 0.2)
