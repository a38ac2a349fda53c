"""Tensor maths with no weights and no files: boxes, NMS and RoI pooling."""
