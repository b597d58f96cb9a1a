"""Single kernels, ops and layers beside their peers."""
