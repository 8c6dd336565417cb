"""The pretraining command: plan, then train."""
