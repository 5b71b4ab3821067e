"""PCA, PPCA, the mixture of PPCA, and maps that are fitted to principal components."""
