device: cpu
seed: 0
dataset:
  source: <python>
  more_sources: []
  unlabeled: null
  root: null
  infer: true
  encoding: null
  classes: null
  path_column: null
  label_column: null
  target_column: null
  split_column: null
  group_column: null
  valid_size: 0.05
  test_size: 0.2
  split_seed: 0
  input_shape: [8, 8, 3]
  stored_size: [8, 8]
  center_crop: 1.0
  mean: [0.51344, 0.50056, 0.50916]
  std: [0.23288, 0.24365, 0.21767]
  uint16_range: [0.0, 65535.0]
  float_range: [0.0, 1.0]
  use_metadata: true
  check_scale: true
  background: [255, 255, 255]
  s: 0.5
  max_unreadable: 0.05
  cache: true
  cache_gb: 20.0
  num_workers: 0
epochs: null
max_steps: 4
max_minutes: null
batch_size: 16
micro_batch_size: 16
optimizer: muon
learning_rate: 0.1
learning_rate_scaling: none
weight_decay: 0.01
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
fine_tune_from: null
replay_passes: 1
start_share: 0.0
own_parts: []
model:
  base_model: resnet_small
  width: 8
  extra_layers: 2
  stem: small
  readout: root_mirrored
  norm: batch
  train_blocks: all
  out_dim: 8
  head_layers: 1
  head_width: 512
  head_norm: true
augment:
  views: 2
  view_scale: 1.0
  crop_scale: [0.2, 1.0]
  crop_ratio: [0.75, 1.3333]
  flip_probability: 0.5
  vertical_flip_probability: 0.0
  quarter_turns: false
  jitter_probability: 0.8
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  grey_probability: 0.2
  blur_probability: 0.0
  blur_sigma: [0.1, 2.0]
loss:
  temperature: 0.15
  positives: views
  use_cosine_similarity: true
monitor:
  enabled: true
  best_by: validation_loss
  patience: null
