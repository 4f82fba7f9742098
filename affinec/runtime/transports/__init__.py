"""Transports: they move the messages of a schedule, as bytes, and decide nothing."""
