# For pretrained encoders that are fine-tuned. The rate of a frozen one is ignored.
task: vqa
optim.lr: loguniform(2e-5, 1e-3)
optim.group_lr.video: loguniform(2e-6, 1e-4)
optim.group_lr.text: loguniform(2e-6, 1e-4)
model.dropout: uniform(0, 0.4)
