"""From an image's bytes to pixels, and from pixels to a model's input."""
