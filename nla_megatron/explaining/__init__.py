"""`explain` and `score`: from vectors to words, and from words to scores."""
