"""From `extract`'s output to training data whose labels a language model wrote."""
