"""The saved model at work."""
