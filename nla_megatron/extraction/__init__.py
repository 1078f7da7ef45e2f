"""`extract` and `check`: making data files from a model and text, and validating them."""
