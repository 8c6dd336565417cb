# The ImageNet recipe of google-research/simclr. Give the images as --data. It is meant for GPUs.
# Unlike the original, it normalises its inputs; docs/training.md lists the differences.
epochs: 100
batch_size: 4096
optimizer: lars
learning_rate: 0.075
learning_rate_scaling: sqrt
weight_decay: 0.000001
warmup_epochs: 10
model:
  base_model: resnet50
  stem: imagenet
  out_dim: 128
  head_width: 2048
dataset:
  input_shape: [224, 224, 3]
  center_crop: 0.875
  s: 1
augment:
  view_scale: 1
  crop_scale: [0.08, 1]
  grey_probability: 0.2
  blur_probability: 0.5
loss:
  temperature: 0.1
