"""Training objectives: each turns a batch into a loss."""
