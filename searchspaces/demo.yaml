# yaml-language-server: $schema=study.schema.json
# Two minutes on a laptop, with nothing to download: does colour matter for telling lesions apart?
# The leaves are synthetic, so the scores say nothing about real ones.
name: demo
data: demo

train:
  model: test_resnet            # a tiny network from timm
  init: scratch
  image_size: 64
  epochs: 10

compare:
  preprocess: [color, grayscale]

search:
  lr: {low: 3e-4, high: 3e-2, log: true}
  dropout: {low: 0, high: 0.5}

trials: 6
repeats: 3
