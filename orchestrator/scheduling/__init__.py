"""Many trials: which is next, and the workers that run them."""
