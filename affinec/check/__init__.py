"""Proofs about layouts: buffers filled once, holders, coverage."""
