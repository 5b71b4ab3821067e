"""Isomap: a graph of neighbours, paths along it, and places from landmarks."""
