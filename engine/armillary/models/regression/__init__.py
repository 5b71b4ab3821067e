"""The regressor, which gives each row a distribution of a numeric target."""
