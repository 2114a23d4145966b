# yaml-language-server: $schema=study.schema.json
# A plain grid over the ranges of "Identification of Plant-Leaf Diseases Using CNN and
# Transfer-Learning Approach", for its plot of accuracy against dropout (Figure 8).
# 36 points for each of 4 models, for GPUs.
name: plantvillage-grid
data: plantvillage              # 2.2 GB, downloaded once

train:
  init: transfer
  split: 80/20
  epochs: 50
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
  model: [efficientnet_b0, mobilenetv2_100, inception_v3, inception_resnet_v2]

search:
  batch_size: [32, 96, 180]
  dropout: [0.2, 0.4, 0.6, 0.8]
  lr: [1e-4, 1e-3, 1e-2]

overrides:
  - when: {model: [inception_v3, inception_resnet_v2]}
    train: {separable: true}

sampler: grid
pruner: none                    # the plot needs a final score at every point
repeats: 10
