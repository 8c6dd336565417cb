"""What every evaluation shares: labelled data, features, classifiers and results."""
