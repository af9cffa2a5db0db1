"""A tensor as a heat map. Python does the slicing, and the scripts in `page/` draw it."""
