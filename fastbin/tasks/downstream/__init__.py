"""What detection, segmentation and depth share: the backbone, the saved file and the common flags."""
