"""Zarr stores, the files that they are read from, and outputs that appear whole or not at all."""
