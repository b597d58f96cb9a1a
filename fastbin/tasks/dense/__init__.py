"""Segmentation and depth with a DeepLab head."""
