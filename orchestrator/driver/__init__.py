"""A sweep from start to finish."""
