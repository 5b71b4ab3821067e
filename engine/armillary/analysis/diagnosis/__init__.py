"""How well 2-D layouts fit their data."""
