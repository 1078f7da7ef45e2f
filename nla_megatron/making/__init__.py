"""`make`: from a model's name to a judged pair, by the other commands."""
