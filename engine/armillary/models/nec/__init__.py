"""Negentropy clustering (NEC) of a map's nodes."""
