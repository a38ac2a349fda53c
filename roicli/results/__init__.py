"""From the head's outputs to detections, records and metrics."""
