"""Measuring detections against the labels of a dataset."""
