"""Statistics that are computed block by block, and then added."""
