"""All that feature_eval may import from simclr, by subject. It is private, as the rest is."""
