"""The views, in a file for each topic."""
