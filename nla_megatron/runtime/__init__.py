"""The ranks: starting them, their layout, and ending them all on a failure."""
