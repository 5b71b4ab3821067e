"""A 2-D layout's hexagons, lifted among the data."""
