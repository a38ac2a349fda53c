"""From one photo and a model to its detections."""
