"""Isomap, with landmarks so that it can project any number of rows."""
