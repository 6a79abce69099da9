"""What the leak tools, compile caches, precision, `verify` and the batch search need of PyTorch."""
