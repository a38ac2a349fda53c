"""Faster R-CNN as plain PyTorch modules, and its weights file. Start at `faster_rcnn.py`."""
