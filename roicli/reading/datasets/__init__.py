"""Labelled datasets: a label file for each image, one file for all, or YOLO's layout."""
