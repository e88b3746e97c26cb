# For a task that brings no space of its own.
optim.lr: loguniform(1e-4, 3e-2)
optim.weight_decay: loguniform(1e-5, 1e-1)
