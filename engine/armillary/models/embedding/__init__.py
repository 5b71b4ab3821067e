"""The neighbour embedding: nodes that summarise the rows, laid out by their neighbours."""
