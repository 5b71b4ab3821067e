"""Readers, the Zarr store, features, export and the simulator."""
