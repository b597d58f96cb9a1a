"""Detection and instance masks with torchvision's heads."""
