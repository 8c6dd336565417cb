"""The parts of `predict`: it streams features, and writes rows that a kill does not lose."""
