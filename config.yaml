# The defaults. `python run.py` reads this file, and `key=value` arguments override it.
# `auto` is decided from the data and the machine, and the run prints what it chose.

# `cpu`, `mps`, `cuda` or `cuda:N`. `auto` tries CUDA, then MPS, then the CPU.
device: auto
# Seeds the weights, the order of the images, the views and the choice of labels.
seed: 0
# The length of the run in passes over the data. Set one of the three lengths.
epochs: auto
# The length in steps.
max_steps: null
# The length in minutes, from the first step.
max_minutes: null
# Images per step, over all processes.
batch_size: auto
# Images per forward pass. `auto` splits a batch that would not fit in memory.
micro_batch_size: auto
# `auto` is `adam`, but `muon` to fine-tune `resnet_small` without a stated rate or decay.
optimizer: auto
# The peak rate, before scaling. `auto` suits the optimizer and the backbone.
learning_rate: auto
# Multiply the rate by batch / 256, or by the root of the batch.
learning_rate_scaling: none
# Never applied to norms, biases, tokens and positions. `auto` suits the optimizer.
weight_decay: auto
# For Adam: add the decay to the gradient, as `torch.optim.Adam` does.
coupled_weight_decay: false
# For SGD, LARS and Muon.
momentum: 0.9
# The linear rise before the cosine. `auto` is 5% of the run.
warmup_epochs: auto
# Scale the gradient down to this norm where it is larger.
clip_grad_norm: null
# `auto` is bf16 where the hardware is faster in it, fp16 on older GPUs, and otherwise fp32.
precision: auto
# The classic switch: `true` means `precision: fp16`.
fp16_precision: false
# What does mixed precision: torch.amp, or NVIDIA apex.
amp_backend: native
# For `amp_backend: apex`.
apex_opt_level: O2
# Compile the views, the model and the loss. `auto` does for long runs on CUDA.
compile: auto
# Use only repeatable kernels on CUDA. Runs on a CPU always repeat.
deterministic: false
# Start one process on each of this many GPUs. 0 means the CPU.
n_gpu: 1
# Start one process on each of these GPUs.
gpu_ids: null
# How often the loss is logged.
log_every_n_steps: 20
# How often validation runs. `auto` is 10%. A percentage is raised if it slows the run.
eval_every_n_epochs: auto
# Save last.pt this often.
checkpoint_every_n_steps: null
# Also save it this often.
checkpoint_every_n_minutes: 5.0
# Start from these weights: a run, its name under runs/, a file, `hf:NAME` or `timm:NAME`.
fine_tune_from: null
# With `model.train_blocks`: train on each view this often. `auto` is 4 in a short CPU run.
replay_passes: auto
# The share of the starting weights in the final ones. `auto` is 0.4 to adapt to photos.
start_share: auto
# A record of the parts that came from Python, so that the run cannot go on without them.
own_parts: []

dataset:
  # The images; the same as `--data`. `null` is the bundled Fashion-MNIST sample.
  source: null
  # Further labelled sources, which are read as one with the first, as in `fit --data A B`.
  more_sources: []
  # A second source, whose images are for training only and count as unlabelled.
  unlabeled: null
  # The folder that a list's paths start from, or that a named data set is kept in.
  root: null
  # `none` where folders are slides or dates, not classes. `folders` passes over metadata.
  labels: auto
  # What the top folders are: `groups` is `patient/class/x.png`. `auto` stops if unclear.
  layout: auto
  # Infer masks, band files, copies, splits and groups. Early runs resume with `null`.
  infer: true
  # That of lists and zip names that are not Unicode, such as `cp1251`.
  encoding: null
  # A text file with one class name a line, which fixes their order.
  classes: null
  # The column of paths or images, by name or by number from 1, if it has no usual name.
  path_column: null
  # Likewise, the column of classes.
  label_column: null
  # What lies between several labels in a cell, besides a bar. `none` keeps cells whole.
  label_separator: auto
  # Likewise, the column of numbers to regress.
  target_column: null
  # Likewise, the column of split names.
  split_column: null
  # Likewise, the column of patients or slides that must not straddle splits.
  group_column: null
  # `folder` makes each image's own folder its group. `auto` goes by columns and paths.
  groups: auto
  # The share of training images held out if there is no validation split. 0 turns it off.
  valid_size: 0.05
  # The share of labelled images held out if there is no test split.
  test_size: 0.2
  # Seeds the splits that are made. It is apart from `seed`, so that runs stay comparable.
  split_seed: 0
  # Height, width and bands that the encoder takes.
  input_shape: auto
  # Height and width that images are decoded to, before views are cropped from them.
  stored_size: auto
  # The share of the short side that evaluation keeps. `auto` is 1, or a hub model's own.
  center_crop: auto
  # Subtracted from each band, in [0, 1] units. `auto` measures the training images.
  mean: auto
  # Each band is then divided by this.
  std: auto
  # The 16-bit values that become 0 and 1. `auto` measures the data set.
  uint16_range: auto
  # Likewise, for float, signed and 32-bit images.
  float_range: auto
  # The value that means no data, beside each file's tag. `none` takes zero borders as data.
  nodata: auto
  # Apply colour profiles, scales, offsets and significant bits. `auto` does as the encoder.
  use_metadata: auto
  # Refuse tiles whose microns differ from each other's or the model's. `auto` does.
  check_scale: auto
  # The RGB colour behind transparent pixels. `auto` is white, or the encoder's own.
  background: auto
  # The bands to keep, from 1. RGB weights take the first three as red, green and blue.
  bands: auto
  # Where arrays keep their bands. `auto` takes the shorter of the two axes.
  band_axis: auto
  # The strength of the colour jitter.
  s: 0.5
  # Stop if more than this share of the images cannot be read.
  max_unreadable: 0.05
  # Keep decoded images on disk. `auto` does if they fit, and otherwise streams.
  cache: auto
  # The size that the cache keeps under, by dropping what was used longest ago.
  cache_gb: 20.0
  # Processes that decode images. 0 decodes in the training process.
  num_workers: auto

model:
  # `resnet_small`, a torchvision ResNet, ResNeXt or DenseNet, or a timm backbone.
  base_model: auto
  # The channels in the first layer of `resnet_small`. `auto` grows with a time budget.
  width: auto
  # Residual layers added to `resnet_small`. `auto` is 2 in a long Muon run of `auto` width.
  extra_layers: auto
  # `imagenet` is the stock stem; `small` keeps the resolution of small images.
  stem: auto
  # How `resnet_small` pools its layers. `auto` is `root_mirrored`, or `root` without flips.
  readout: auto
  # `auto` is `batch`. Only `batch` puts a norm in the head.
  norm: auto
  # Train only this many of the backbone's last blocks, and keep the rest as they are.
  train_blocks: all
  # The size of the projection that the loss sees. `auto` is 128.
  out_dim: auto
  # Linear layers in the projection head. `auto` is 2.
  head_layers: auto
  # The size of the head's hidden layers. `auto` is that of the features, up to 512.
  head_width: auto
  # `false` leaves BatchNorm out of the head, as the classic models do.
  head_norm: auto

augment:
  # Views of each image, all positives of each other.
  views: 2
  # A view's side, as a share of the input's. `auto` is 1, or less where a CPU gains by it.
  view_scale: auto
  # The least and the most of the area in a crop. `auto` is 0.3 to 1, or close-ups.
  crop_scale: auto
  # The least and the greatest width over height of a crop.
  crop_ratio: [0.75, 1.3333]
  # The chance of a left-right flip.
  flip_probability: 0.5
  # The chance of an upside-down flip.
  vertical_flip_probability: 0.0
  # Turn each view by 0, 90, 180 or 270 degrees. Needs a square input.
  quarter_turns: false
  # The chance of colour jitter: the next four, in random order.
  jitter_probability: 0.8
  # The brightness changes by up to this times `dataset.s`.
  brightness: 0.8
  # Likewise, the contrast.
  contrast: 0.8
  # Likewise, the saturation.
  saturation: 0.8
  # Likewise, the hue, up to half a turn. Without RGB, it is the gain of each band.
  hue: 0.2
  # The chance that a view loses its colour.
  grey_probability: 0.2
  # The chance of a Gaussian blur. `auto` is 0.5 from 96 px up, and 0 below.
  blur_probability: auto
  # The least and the greatest deviation of the blur, in pixels.
  blur_sigma: [0.1, 2.0]

loss:
  # Similarities are divided by this.
  temperature: 0.15
  # `labels` also draws the images of one class together (SupCon). Unlabelled ones stay alone.
  positives: views
  # `false` takes the dot product of the projections as they are.
  use_cosine_similarity: true

monitor:
  # `false` keeps the losses and drops the feature measurements and the pictures.
  enabled: true
  # The value that picks best.pt and that early stopping watches.
  best_by: validation_loss
  # Stop after this many evaluations without a better value.
  patience: null
