"""Hierarchies of maps, in which each child shows one part of its parent."""
