"""The run folder: its lock, logs and checkpoints."""
