"""Calibration of a target sample by a reference sample with known values."""
