"""What the installed transformers knows of a model: its tensors in memory, those of its files, and the map between."""
