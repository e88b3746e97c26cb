task: recommendation
model.name: ease
model.l2: loguniform(10, 5000)           # its one setting; more users want more
