"""Box files of every kind, for proposals, labels and detections alike."""
