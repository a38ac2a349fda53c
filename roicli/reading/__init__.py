"""Files in, plain data out: images, boxes and datasets. Nothing here imports torch."""
