"""Trains any Method: steps, mixed precision, several processes, checkpoints and resumes."""
