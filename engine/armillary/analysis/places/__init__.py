"""Where things lie on a screen: spaces, the sphere, outlines, the nodes' mesh and tours."""
