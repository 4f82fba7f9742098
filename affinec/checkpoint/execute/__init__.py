"""Does what was decided: reads, copies and writes bytes in bounded memory. Nothing here knows a model."""
