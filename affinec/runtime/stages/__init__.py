"""Work on a source before it is packed."""
