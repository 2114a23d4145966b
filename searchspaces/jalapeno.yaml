# yaml-language-server: $schema=study.schema.json
# "Analysis of New RGB Vegetation Indices for PHYVV and TMV Identification in Jalapeño Pepper
# (Capsicum annuum) Leaves Using CNNs-Based Model": five representations, four models, scratch and transfer.
name: jalapeno

# The paper's photos are not public, so PlantVillage's peppers stand in. Give your own with --data.
data:
  source: plantvillage
  classes: ["Pepper*"]
  per_class: 100                # as many as the paper had

train:
  split: 80/20
  validation: 0.2
  augment: rotate_flip          # from scratch too, so that only the initial weights differ
  optimizer: sgd
  momentum: 0.9
  weight_decay: 1e-5
  batch_size: 16
  epochs: 100
  # The paper describes none of these extras, so they are off.
  schedule: constant
  dropout: 0
  label_smoothing: 0
  head_lr_scale: 1
  trained_stages: all
  average: false

compare:
  preprocess: [color, nrbvi, nrbvi_jet, ngbvi, ngbvi_jet]
  model: [vgg16, xception, inception_v3, mobilenetv2_100]   # Xception's weights come from GitHub
  init: [scratch, transfer]

overrides:                      # Table 1
  - when: {model: vgg16}
    train: {lr: 1e-3, weight_decay: 1e-4}
  - when: {model: xception}
    train: {lr: 1e-4}
  - when: {model: [inception_v3, mobilenetv2_100]}
    search: {lr: [1e-3, 1e-4]}

sampler: grid
pruner: none                    # the lower rate starts slowly, and deserves all its epochs
repeats: 10
