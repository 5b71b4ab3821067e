"""Classifiers that give each class one or more probabilistic principal surfaces."""
