"""What maps are made for: statistics by node, calibration by a reference sample, and outliers."""
