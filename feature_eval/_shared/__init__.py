"""What the evaluation commands have in common."""
