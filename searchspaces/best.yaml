# yaml-language-server: $schema=study.schema.json
# Our own recipe for the most accuracy from the least compute: a small pretrained network, few epochs,
# and a short search of the one setting that matters most. Give your own images with --data.
name: best
data: plantvillage

train:
  model: efficientnet_b0
  image_size: 192               # three quarters of the arithmetic of its own 224
  epochs: 10

search:
  lr: {low: 3e-4, high: 3e-3, log: true}

trials: 4
repeats: 3
