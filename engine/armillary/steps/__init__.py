"""Each command's options and action, defined once for the command line and for recipes."""
