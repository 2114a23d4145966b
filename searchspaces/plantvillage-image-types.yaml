# yaml-language-server: $schema=study.schema.json
# Table 9 of "Identification of Plant-Leaf Diseases Using CNN and Transfer-Learning Approach":
# how much do colour and background matter? 36 arms of 20 trials, for GPUs.
name: plantvillage-image-types
data: plantvillage              # 2.2 GB, downloaded once

train:
  init: transfer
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
  preprocess: [color, grayscale, segmented]
  split: [80/20, 70/30, 60/40]

search:                         # Table 7
  batch_size: {low: 32, high: 180, step: 4}
  dropout: {low: 0.2, high: 0.8}
  lr: {low: 1e-4, high: 1e-2, log: true}

overrides:
  - when: {model: [inception_v3, inception_resnet_v2]}
    train: {separable: true}
  - when: {split: 70/30}
    train: {epochs: 45}
  - when: {split: 60/40}
    train: {epochs: 30}

trials: 10
repeats: 10
