"""Table files written a block at a time, one module per format."""
