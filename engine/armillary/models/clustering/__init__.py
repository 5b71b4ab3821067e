"""Clusters of a map's nodes: their moments, their merging, the tree, and where to cut it."""
