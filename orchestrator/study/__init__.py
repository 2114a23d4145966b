"""What to run: the study file, its recipes and its arms."""
