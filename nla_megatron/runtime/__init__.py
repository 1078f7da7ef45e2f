"""Starting the ranks, ending them on failure, and loading and saving a model."""
