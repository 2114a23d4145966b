# yaml-language-server: $schema=study.schema.json
# An ablation: does attention after a ResNet-18 help, and does another loss add to that?
# It runs on synthetic leaves as it is. For your own: orchestrate sweep attention --data path/to/photos
data: demo

train:
  model: attention/mine.py:net
  image_size: 128
  epochs: 8

arms:
  Baseline: {}
  Channel attention: {model.attention: channel}
  CBAM: {model.attention: cbam}
  CBAM and poly loss:
    model.attention: cbam
    loss: attention/mine.py:poly
    loss.scale: 2.0

repeats: 3
