"""Other projects' checkpoints in, and ONNX out."""
