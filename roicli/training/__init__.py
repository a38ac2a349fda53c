"""Making weights: compression, calibration and training."""
