"""The clusters of a projection: their prototypes, their likeness to labels, and their gene sets."""
