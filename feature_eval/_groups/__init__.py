"""Groups of images with one label each, such as the tiles of a slide."""
