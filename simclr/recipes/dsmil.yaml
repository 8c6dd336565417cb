# The model, preprocessing and settings of the SimCLR in binli123/dsmil-wsi.
# Unlike the original, it warms up; docs/training.md lists the differences.
epochs: 100
batch_size: 4096
optimizer: adam
learning_rate: 0.00001
weight_decay: 0.00001
coupled_weight_decay: true
model:
  base_model: resnet18
  stem: imagenet
  norm: instance
  out_dim: 256
  head_layers: 2
  head_width: features
  head_norm: false
dataset:
  input_shape: [224, 224, 3]
  mean: 0
  std: 1
  s: 1
  valid_size: 0.1
augment:
  view_scale: 1
  crop_scale: [0.08, 1]
  grey_probability: 0.2
  blur_probability: 0.5
loss:
  temperature: 0.5
