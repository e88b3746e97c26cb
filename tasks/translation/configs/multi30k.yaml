# Multi30k, English to German, with the default model. Give data.path.
task: translation
data: {source: en, target: de}
model.dropout: 0.15
train.epochs: 10
checkpoint.average: 3
