"""Fair, fast model comparisons for leaf-disease classifiers."""
