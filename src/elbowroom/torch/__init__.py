"""The PyTorch adapter. Importing it imports torch."""
