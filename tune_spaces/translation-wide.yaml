# For Transformers of width 256 or more.
task: translation
optim.lr: loguniform(2e-4, 2e-3)
optim.warmup: choice(0.25ep, 0.5ep, 1ep)
model.dropout: uniform(0.1, 0.4)         # small corpora want the high end
