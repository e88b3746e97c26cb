task: recommendation
model.name: itemknn
model.neighbours: int(10, 500)
model.shrink: loguniform(0.1, 200)
