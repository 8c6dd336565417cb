# SimCLR on the last block of a public encoder: --config adapt max_minutes=10
# Add fine_tune_from= for another encoder, and --config satellite or pathology for such tiles.
fine_tune_from: hf:facebook/dinov2-small
max_minutes: 5
batch_size: 64
optimizer: adam
learning_rate: 0.0007
log_every_n_steps: 5
model:
  train_blocks: 1
dataset:
  s: 0.4
augment:
  views: 3
  blur_probability: 0
loss:
  temperature: 0.5
