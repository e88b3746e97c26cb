task: federated
optim.lr: loguniform(0.02, 0.5)          # a client's rate; federated.clip follows it unless set
optim.weight_decay: loguniform(1e-5, 1e-2)
federated.loss: choice(hinge, cross_entropy)
