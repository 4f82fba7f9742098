"""Measures a machine by running small transfers, and finds the topology under which they simulate alike."""
