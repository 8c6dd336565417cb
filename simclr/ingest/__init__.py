"""One reader for each way that images are kept. Each gives a Manifest."""
