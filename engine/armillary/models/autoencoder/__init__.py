"""The autoencoder, and its network."""
