# EPISODE++ on SNLI, as published (not reproduced). Give data.path and data.vectors.
# The paper uses glove.840B.300d.txt, and also samples 2, 6 and 8 clients.
task: federated
federated:
  algorithm: episode_mem
  clients: 8
  sampled: 4
  local_steps: 4
  heterogeneity: 0.7
  clip: 0.03
  loss: hinge
model: {name: rnn, cell: tanh, width: 2048, head_width: 512, pooling: max}
train: {batch_size: 64, steps: 5375, eval_every: 215}
optim: {lr: 0.03, weight_decay: 5e-4, schedule: milestones, milestones: [2688, 4031], decay: 0.5}
checkpoint: {every: 215}
