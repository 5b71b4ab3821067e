"""Passes over blocks of rows: on threads, on Dask clusters and on GPUs."""
