"""`explore`: a page on which to read a model's activations, and the server behind it."""
