"""Quantized weights. docs/quantizing.md has the schemes and their arithmetic.

    scheme.py      a scheme: how values are coded, packed and scaled, and what files call the results
    configs.py     the `quantization_config` of each scheme
    recognise.py   whether and how some tensors are quantized
    derived.py     between the tensors of files and the derived tensors of a layout
    unscaled.py    keeps values from being parted from their scales

A new scheme is a function in scheme.py and its config. A new `Rule` also needs its `Quotient`, a few lines in each
engine, and a few in their slow twin, trial/quantizing.py.
"""
