"""Differentiable ops: each is a PyTorch reference plus the call into its Triton kernels."""
