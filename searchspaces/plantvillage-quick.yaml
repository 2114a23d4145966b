# yaml-language-server: $schema=study.schema.json
# A cut of the plantvillage study, sized for about an hour on two CPU cores: its two small models,
# one split, and fewer, smaller images. Expect lower scores than the paper's.
name: plantvillage-quick
data:
  source: plantvillage          # 2.2 GB, downloaded once
  per_class: 60

train:
  image_size: 128
  split: 80/20
  epochs: 8
  head: batchnorm
  l1: 1e-5                      # the paper penalises the last layer, but gives no strengths
  l2: 1e-4
  optimizer: adam               # it names no optimiser
  # It describes none of these extras, so they are off.
  augment: none
  weight_decay: 0
  label_smoothing: 0
  head_lr_scale: 1
  trained_stages: all
  average: false

compare:
  model: [efficientnet_b0, mobilenetv2_100]
  init: [scratch, transfer]

search:                         # Table 7
  batch_size: {low: 32, high: 180, step: 4}
  dropout: {low: 0.2, high: 0.8}
  lr: {low: 1e-4, high: 1e-2, log: true}

trials: 4
repeats: 3
