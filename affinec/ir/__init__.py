"""The frozen values that pass between stages, and their text and file forms."""
