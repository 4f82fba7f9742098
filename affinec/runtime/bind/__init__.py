"""From the tensors of one process to tables of copies at their addresses."""
