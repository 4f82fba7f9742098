"""Source and target layouts to folded regions."""
