# yaml-language-server: $schema=study.schema.json
# "Pep-VGGNet: A Novel Transfer Learning Method for Pepper Leaf Disease Diagnosis": a small dense head
# against VGG16's own, on frozen convolutions, with and without stronger greens and yellows.
name: pepper-vgg

# The paper's photos are not public, so PlantVillage's peppers stand in. Give your own with --data.
data:
  source: plantvillage
  classes: ["Pepper*"]

train:
  model: vgg16
  freeze: true
  image_size: 224
  split: 70/10/20
  class_weights: balanced       # the paper's classes are unequal
  augment: affine               # Table 1
  views: 9
  optimizer: adam
  lr: 1e-4
  batch_size: 32
  dropout: 0.5
  epochs: 50
  schedule: plateau
  patience: 10                  # it stops early, but does not say when
  # It describes none of these extras, so they are off.
  weight_decay: 0
  label_smoothing: 0
  head_lr_scale: 1
  average: false

compare:
  head: [dense, original]
  preprocess: [green_yellow, color]

repeats: 5                      # the paper reports one run
