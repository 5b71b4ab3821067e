"""Inner loops over rows × nodes."""
