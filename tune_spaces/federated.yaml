task: federated
optim.lr: loguniform(0.01, 1)            # a client's rate; the clipping parameter follows it
optim.weight_decay: loguniform(1e-5, 1e-2)
