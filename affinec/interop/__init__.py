"""Layouts from elsewhere: presets, DTensors, affine maps."""
