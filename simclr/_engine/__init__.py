"""The training step that pretraining and fine-tuning share."""
