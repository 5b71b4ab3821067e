"""What is computed from catalogues and fitted models: selections, rasters, tours, neighbours."""
