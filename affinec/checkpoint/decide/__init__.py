"""Decides what a conversion or a load will do, and refuses what would give a wrong model. Nothing here writes."""
