# EPISODE++ on Sentiment140, as published (not reproduced). Give data.path and data.vectors.
# The paper uses glove.840B.300d.txt, and also samples 2, 6 and 8 clients.
task: federated
data: {tokens: whitespace}
federated:
  algorithm: episode_mem
  clients: 8
  sampled: 4
  local_steps: 4
  heterogeneity: 0.9
  clip: 0.01
  loss: hinge
model: {name: rnn, cell: tanh, width: 2048, head_width: 512, pooling: max}
train: {batch_size: 64, steps: 2000, eval_every: 100}
optim: {lr: 0.03, weight_decay: 5e-4, schedule: milestones, milestones: [1000, 1500], decay: 0.5}
