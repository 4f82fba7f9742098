"""Runs a schedule on real buffers."""
