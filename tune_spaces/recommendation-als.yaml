task: recommendation
model.name: als
model.l2: loguniform(1, 300)
model.confidence: loguniform(0.5, 100)   # sparser data wants more
