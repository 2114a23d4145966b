"""One trial: the model, its inputs and the loop."""
