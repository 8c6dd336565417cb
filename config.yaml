# The default settings of `python run.py`. Edit them here, or override them on the command line:
#     python run.py --data my_images max_minutes=10 loss.temperature=0.1
# A value of `auto` is chosen to suit the data and the machine, and the run prints its choice.

# ===== The settings that matter most =====

# The images to read; the same as `--data`. `null` is the bundled Fashion-MNIST sample.
dataset.source: null
# The height, width and number of channels of the encoder's input.
dataset.input_shape: auto
# The length of the run in minutes, counted from the first step.
max_minutes: null
# The length of the run in epochs. Set only one of `epochs`, `max_steps` and `max_minutes`. For
# pretraining, `auto` is a few minutes on a CPU, and about 100 epochs on CUDA.
epochs: auto
# The number of images in each step, summed over all processes.
batch_size: auto
# The learning rate at the end of the warm-up. `auto` depends on the optimizer and backbone.
learning_rate: auto
# The backbone: `resnet_small`, a torchvision ResNet, ResNeXt or DenseNet, or a timm model. `auto`
# is `resnet18` on CUDA, and `resnet_small` elsewhere. A name of pretrained weights, such as
# `timm:resnet18.a1_in1k` or `hf:NAME`, starts from them, as `fine_tune_from` does.
model.base_model: auto
# Start from these weights: a run folder, a weights file, `hf:NAME` or `timm:NAME`. A run also
# passes on its data, views, loss, teacher and optimizer settings, unless you set others. `auto` is
# the published weights of `model.base_model`, or of ResNet-18.
fine_tune_from: null
# The temperature of NT-Xent. Similarities are divided by it, so a lower one gives more weight to
# the hardest negatives.
loss.temperature: 0.15
# The range of a random crop's area, as a fraction of the image. `auto` is 0.3 to 1. For
# `resnet_small` it is 0.2 to 1, and less if the views are under half the input's side.
augment.crop_scale: auto
# The strength of the colour jitter.
dataset.s: 0.5
# `cpu`, `mps`, `cuda` or `cuda:N`. `auto` tries CUDA, then MPS, then the CPU.
device: auto

# ===== All other settings =====

# Seeds the weights, the order of the images, the views and the choice of labels.
seed: 0
# The length of the run in optimizer steps.
max_steps: null
# The number of images in each forward pass. The loss still covers the whole batch. `auto` splits a
# batch only if it would not fit in memory.
micro_batch_size: auto
# The optimizer. `auto` is `adam`, except that `finetune` uses `muon` for `resnet_small` if you set
# neither a learning rate nor a weight decay.
optimizer: auto
# `linear` multiplies the learning rate by `batch_size` / 256, and `sqrt` by the square root of
# `batch_size`.
learning_rate_scaling: none
# The weight decay. Norms, biases, class tokens and position embeddings are never decayed. `auto`
# depends on the optimizer.
weight_decay: auto
# For Adam: add the weight decay to the gradient, as `torch.optim.Adam` does.
coupled_weight_decay: false
# The momentum of SGD, LARS and Muon.
momentum: 0.9
# The length of the learning rate's linear warm-up. `auto` is 5% of the run.
warmup_epochs: auto
# Clip the gradient to this norm.
clip_grad_norm: null
# The floating-point precision of training. `auto` is bf16 if the hardware is faster in it, fp16 on
# older GPUs, and otherwise fp32.
precision: auto
# `true` means `precision: fp16`. The config files of sthalles/SimCLR have this key.
fp16_precision: false
# The library for mixed precision: torch.amp, or NVIDIA apex.
amp_backend: native
# The optimisation level for `amp_backend: apex`.
apex_opt_level: O2
# Run `torch.compile` on the views, model and loss. `auto` does so in long runs on CUDA.
compile: auto
# Use only deterministic kernels on CUDA. Runs on a CPU are always deterministic.
deterministic: false
# Start one process on each of this many GPUs. 0 means the CPU.
n_gpu: 1
# Start one process on each of these GPUs.
gpu_ids: null
# Log the loss after this many steps.
log_every_n_steps: 20
# The interval between evaluations. `auto` is 10% of the run. With a percentage, evaluations that
# would slow the run much are skipped; a number of epochs is kept exactly.
eval_every_n_epochs: auto
# Save the checkpoint last.pt after this many steps.
checkpoint_every_n_steps: null
# Save the checkpoint last.pt after this many minutes.
checkpoint_every_n_minutes: 5.0
# Also learn from the features of this frozen encoder, which is anything that `--ckpt` takes. The
# time to compute them counts towards `max_minutes`. With `loss.dense_weight`, they are the features
# of each patch. `auto` is DINOv2-small with `fine_tune_from=auto`, and else none.
teacher: null
# The input size of a public teacher, in pixels. `auto` is 112, or more if the images are larger and
# there is time to embed them all.
teacher_side: auto
# The largest number of training images that the teacher embeds. `auto` is as many as take 30% of
# `max_minutes`, or without a time limit 5,000 on a CPU and 200,000 on CUDA.
teacher_images: auto
# The saved weights are a weighted average of the initial and the trained weights, and this is the
# fraction of the initial ones. `auto` is 0.4 when the last blocks of a public encoder are adapted
# to photos, and otherwise 0.
start_share: auto
# Do not set this. It records which objects were passed to `simclr.pretrain`, since they must be
# passed again to resume the run.
own_parts: []
# Do not set this. It records the class of a method from Python, for comparing runs.
method_name: null

dataset:
  # More labelled sources, which are merged with the first, as in `fit --data A B`.
  more_sources: []
  # A second source, whose images are used without labels and only for training.
  unlabeled: null
  # The folder that a list's paths start from, or where a torchvision data set is stored.
  root: null
  # `none` ignores all labels. `folders` uses the class folders and ignores metadata files.
  labels: auto
  # Whether the top folders are splits, classes or groups, as in `patient/class/x.png`. `auto`
  # infers this, and stops with an error if the layout is ambiguous.
  layout: auto
  # Whether to use file and folder names to infer splits and groups, to skip segmentation masks and
  # duplicated folders, and to join files that each hold one band of an image.
  infer: true
  # The file types to read from folders and archives, such as `.png`. `auto` reads all, and
  # recognises a file without a known suffix by its content.
  suffixes: auto
  # The text encoding, such as `cp1251`, of CSV files, other image lists and the names inside zip
  # files, if they are not Unicode.
  encoding: null
  # A text file or workbook with a class name per line, which sets the order of the classes.
  classes: null
  # The column of paths or images, by name or by number from 1. Set it if the column is not found
  # automatically.
  path_column: null
  # The column of class labels, by name or by number from 1.
  label_column: null
  # The separator between several labels in a cell, in addition to `|`. `none` reads each cell as
  # one label.
  label_separator: auto
  # The column of regression targets, by name or by number from 1.
  target_column: null
  # The column of split names, by name or by number from 1.
  split_column: null
  # The column of groups, such as patients or slides, that must each stay in one split.
  group_column: null
  # `folder` makes each image's folder its group. `auto` infers groups; `none` uses none.
  groups: auto
  # The fraction of training images that is held out for validation, if the data has no validation
  # split. 0 holds out none.
  valid_size: 0.05
  # The fraction of labelled images held out if there is no test split.
  test_size: 0.2
  # The seed for making splits. It is separate from `seed`, so that runs stay comparable.
  split_seed: 0
  # Height and width that images are decoded to, before views are cropped from them.
  stored_size: auto
  # The size of the central crop for evaluation, as a fraction of the image's short side. With
  # `auto`, a new run sees whole images, and a public encoder keeps its published crop except on
  # long images; see docs/training.md.
  center_crop: auto
  # The mean that is subtracted from each channel, for pixel values in [0, 1]. `auto` computes it
  # from the training images.
  mean: auto
  # The standard deviation that each channel is divided by, after the mean is subtracted. `auto`
  # computes it from the training images.
  std: auto
  # The two 16-bit values that are scaled to 0 (black) and 1 (white). `auto` chooses them from the
  # data set.
  uint16_range: auto
  # The two values that are scaled to 0 (black) and 1 (white) in float, signed and 32-bit images.
  float_range: auto
  # A pixel value that marks missing data, in addition to each file's no-data tag. With `none`, a
  # border of zeros counts as data.
  nodata: auto
  # Whether to apply a file's colour profile, its scale and offset, and its stated bit depth. `auto`
  # uses the choice that is saved with the encoder.
  use_metadata: auto
  # Refuse tiles whose microns per pixel differ from each other's or from the model's.
  check_scale: auto
  # The RGB colour behind transparent pixels. `auto` is white, or the encoder's own.
  background: auto
  # The channels to keep, counted from 1. An RGB encoder takes the first three as red, green and
  # blue.
  bands: auto
  # Whether arrays have channels first or last. `auto` takes the shorter of the two axes.
  band_axis: auto
  # Stop if more than this fraction of the images cannot be read.
  max_unreadable: 0.05
  # Whether to cache decoded images on disk. `auto` caches them if they fit, and otherwise decodes
  # them again in every epoch.
  cache: auto
  # The size limit of the cache in GB. The least recently used entries are evicted.
  cache_gb: 20.0
  # The number of threads that decode images. 0 decodes in the calling thread.
  num_workers: auto

model:
  # The number of channels in the first layer of `resnet_small`. `auto` chooses more channels for a
  # larger `max_minutes`.
  width: auto
  # The residual layers added to `resnet_small`. `auto` is 2 in a long run with Muon, unless
  # `model.width` is set, and otherwise 0.
  extra_layers: auto
  # The first layer. `imagenet` is the stock one, which downsamples. `small` keeps the resolution,
  # and is what `auto` picks for small images.
  stem: auto
  # How `resnet_small` pools its layers into features; see docs/training.md. `auto` is `root`, which
  # tells an image from its mirror image. Other backbones have `last`, and `depths`, which adds four
  # pooled blocks to it.
  readout: auto
  # The backbone's normalisation layer. `auto` is `batch`. With any other kind, the projection head
  # has no normalisation.
  norm: auto
  # Train only this many of the backbone's last blocks, and freeze the rest.
  train_blocks: all
  # The size of the projection that the loss sees. `auto` is 128.
  out_dim: auto
  # The number of linear layers in the projection head. `auto` is 2.
  head_layers: auto
  # The size of the head's hidden layers. `auto` is the number of features, up to 512.
  head_width: auto
  # Whether the projection head has BatchNorm. `--config classic` sets it to `false`.
  head_norm: auto

augment:
  # The number of augmented views of each image. All of them are positives of each other.
  views: 2
  # The side of a view, as a fraction of the input's side. Smaller views make a step faster, so
  # `auto` is below 1 for `resnet_small` and for adapting a transformer on a CPU.
  view_scale: auto
  # The range of a random crop's aspect ratio, width over height.
  crop_ratio: [0.75, 1.3333]
  # The probability of a horizontal flip.
  flip_probability: 0.5
  # The probability of a vertical flip.
  vertical_flip_probability: 0.0
  # Rotate each view by 0, 90, 180 or 270 degrees at random. The input must be square.
  quarter_turns: false
  # The probability of colour jitter, which changes brightness, contrast, saturation and hue.
  jitter_probability: 0.8
  # Colour jitter changes the brightness by up to this value times `dataset.s`.
  brightness: 0.8
  # Colour jitter changes the contrast by up to this value times `dataset.s`.
  contrast: 0.8
  # Colour jitter changes the saturation by up to this value times `dataset.s`.
  saturation: 0.8
  # Colour jitter shifts the hue by up to this value times `dataset.s`, where 1 is the whole colour
  # circle. In multispectral images it changes the gain of each band instead.
  hue: 0.2
  # The probability that a view is converted to greyscale.
  grey_probability: 0.2
  # The probability of a Gaussian blur. `auto` is 0.5 for inputs of 96 px or more, or if you change
  # `augment.blur_sigma`, and otherwise 0.
  blur_probability: auto
  # The range of the blur's standard deviation, in pixels.
  blur_sigma: [0.1, 2.0]

loss:
  # With `labels`, all images of a class are positives of each other (supervised contrastive
  # learning). An unlabelled image has only its own views as positives.
  positives: views
  # `false` uses the dot product of the projections without normalising them.
  use_cosine_similarity: true
  # The weight of the agreement with `teacher`, relative to NT-Xent. Unless it is set,
  # `resnet_small` gets 1, and a run with `dense_weight` 200.
  teacher_weight: 2.0
  # The weight of NT-Xent between the places that two views share, which suits detection and
  # segmentation. Above 0, as in `--config backbone`, `auto` also picks a network and a size for
  # those tasks.
  dense_weight: 0.0
  # The weight of the cross-entropy on labels and pseudo-labels, relative to NT-Xent. 0 leaves the
  # labels unused, and `--config semi` sets 2.
  label_weight: 0.0

monitor:
  # `false` logs the losses, but no kNN accuracy, other feature metrics or pictures.
  enabled: true
  # The metric that selects best.pt, and that early stopping watches.
  best_by: validation_loss
  # Stop early after this many evaluations without an improvement.
  patience: null
