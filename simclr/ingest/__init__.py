"""From paths to a Manifest: a reader for each kind of source, and all inference rules."""
