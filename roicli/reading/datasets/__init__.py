"""Labelled datasets in the VOC, COCO, YOLO and keras-frcnn layouts."""
