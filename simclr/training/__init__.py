"""A pretraining run: its command line, every `auto` rule, the loop and its monitoring."""
