"""What makes the model quick without changing its answers. Start at `accelerate.py`."""
