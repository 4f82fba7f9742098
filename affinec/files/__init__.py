"""Files that users give and that affinec ships: paths, text, configs and resources."""
