"""`save`: a conversion whose input is a live model.

`source.py` presents the model as a checkpoint, so that a conversion decides on it as on any other. `windows.py` cuts
the output's files into a window for each process and round, and `writing.py` fills each round by a transfer.
"""
