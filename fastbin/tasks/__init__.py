"""What a backbone is trained for and scored on: pretraining, linear evaluation, detection, segmentation, depth."""
