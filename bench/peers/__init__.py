"""The same methods in plain PyTorch and on other libraries. Nothing here imports fastbin."""
