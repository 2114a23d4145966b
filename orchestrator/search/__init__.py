"""Which trial is next, and how each one ended. It uses Optuna, and never Ray."""
