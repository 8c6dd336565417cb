"""Analyses of data and classifiers: heat maps, suspect labels, neighbours, active learning."""
