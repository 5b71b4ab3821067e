"""One file per model: its maths and its estimator class."""
