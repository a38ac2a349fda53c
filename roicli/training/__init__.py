"""Training a detector: its targets, losses and loop. Start at `train.py`."""
