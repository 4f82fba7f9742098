"""Strided blocks and boxes, held in NumPy columns."""
