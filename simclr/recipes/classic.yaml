# The model, preprocessing and settings of sthalles/SimCLR (2020).
# Unlike the original, it warms up; docs/training.md lists the differences.
epochs: 80
batch_size: 512
optimizer: adam
learning_rate: 0.0003
weight_decay: 0.00001
coupled_weight_decay: true
model:
  base_model: resnet18
  stem: imagenet
  norm: batch
  out_dim: 256
  head_layers: 2
  head_width: features
  head_norm: false
dataset:
  input_shape: [96, 96, 3]
  mean: 0
  std: 1
  s: 1
augment:
  view_scale: 1
  crop_scale: [0.08, 1]
  grey_probability: 0.2
  blur_probability: 0.5
loss:
  temperature: 0.5
