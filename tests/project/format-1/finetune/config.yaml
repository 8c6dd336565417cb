device: cpu
seed: 0
dataset:
  source: <python>
  root: null
  labels: auto
  classes: null
  path_column: null
  label_column: null
  target_column: null
  split_column: null
  group_column: null
  valid_size: 0.1
  test_size: 0.2
  split_seed: 0
  input_shape: [8, 8, 3]
  stored_size: [8, 8]
  center_crop: 1.0
  mean: [0.51344, 0.50056, 0.50916]
  std: [0.23288, 0.24365, 0.21767]
  uint16_range: [0.0, 65535.0]
  float_range: [0.0, 1.0]
  background: [255, 255, 255]
  band_axis: auto
  s: 0.5
  max_unreadable: 0.05
  cache: true
  num_workers: 0
epochs: null
max_steps: 4
max_minutes: null
batch_size: 16
micro_batch_size: 16
optimizer: adam
learning_rate: 0.001
learning_rate_scaling: none
weight_decay: 0.05
coupled_weight_decay: false
momentum: 0.9
warmup_epochs: 0.2
clip_grad_norm: null
precision: fp32
fp16_precision: false
amp_backend: native
apex_opt_level: O2
compile: false
deterministic: false
n_gpu: 1
gpu_ids: null
log_every_n_steps: 1
eval_every_n_epochs: 100.0
checkpoint_every_n_steps: null
checkpoint_every_n_minutes: 5.0
task: classification
label_fraction: 1.0
labels_per_class: null
from_scratch: false
head_learning_rate: 0.003
balanced: false
max_samples: null
augmented: true
score_only: false
augment:
  views: 1
  view_scale: 1.0
  crop_scale: [0.6, 1.0]
  crop_ratio: [0.75, 1.3333]
  flip_probability: 0.5
  vertical_flip_probability: 0.0
  quarter_turns: false
  jitter_probability: 0.0
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  grey_probability: 0.0
  blur_probability: 0.0
  blur_sigma: [0.1, 2.0]
