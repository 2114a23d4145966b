"""From a cluster file to a running study, and its results back."""
