"""Classic checkpoints: reading them, and the box rules that their models keep."""
