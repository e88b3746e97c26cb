# For a Hugging Face model, which model.name names. It brings its own dropout.
task: translation
optim.lr: loguniform(1e-5, 1e-3)         # T5 takes the high end, Marian and mBART the low
optim.weight_decay: choice(0, 0.01, 0.1)
model.label_smoothing: choice(0, 0.1)
