# The CIFAR-10 recipe of dkobak/simclr-cifar10. It is meant for a GPU.
# Unlike the original, it warms up and normalises its inputs; docs/training.md lists the differences.
epochs: 1000
batch_size: 512
optimizer: sgd
learning_rate: 0.06
momentum: 0.9
weight_decay: 0.0005
warmup_epochs: 10
model:
  base_model: resnet18
  stem: small
  out_dim: 128
  head_width: 1024
  head_norm: false
dataset:
  source: cifar10
  input_shape: [32, 32, 3]
  s: 0.5
augment:
  view_scale: 1
  crop_scale: [0.2, 1]
  grey_probability: 0.1
  blur_probability: 0
loss:
  temperature: 0.5
