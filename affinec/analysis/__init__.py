"""Cost, simulation, traces and reports of a schedule."""
