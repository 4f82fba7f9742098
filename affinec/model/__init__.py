"""What a model is: its config, its tensors and their names, its ties and its wrappers."""
