"""Running trials on workers and nodes. It uses Ray, and never Optuna."""
