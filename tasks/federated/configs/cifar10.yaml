# EPISODE on CIFAR-10 with a ResNet, as published (not reproduced). Give data.path.
task: federated
federated:
  algorithm: episode
  clients: 8
  sampled: 8
  local_steps: 8
  heterogeneity: 0.7
  clip: 0.1
  loss: hinge
model: {name: resnet32}
train: {batch_size: 128, epochs: 150, eval_every: 5ep}
optim: {lr: 0.1, weight_decay: 5e-4, schedule: milestones, milestones: [80ep, 120ep], decay: 0.1}
