"""Trains networks on labels or on a teacher's outputs: fine-tuning and distillation."""
