"""Which images belong together: by ids, by names, as copies, or as photos of one leaf."""
