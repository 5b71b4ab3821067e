"""Trees of maps, in which each child shows a part of its parent in detail."""
