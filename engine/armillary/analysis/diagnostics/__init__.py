"""How well a 2-D layout fits its data."""
