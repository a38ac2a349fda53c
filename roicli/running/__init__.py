"""A run over many inputs: the work on each, where it is done, and what is kept."""
