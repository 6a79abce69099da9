"""A budget in one line, for the libraries that own the training loop."""
