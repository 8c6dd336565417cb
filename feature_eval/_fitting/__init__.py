"""The fit command. It arranges pretraining, features and probes, and trains nothing itself."""
