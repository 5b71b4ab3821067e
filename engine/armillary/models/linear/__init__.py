"""PCA, PPCA and their mixture, and the maps of principal components."""
