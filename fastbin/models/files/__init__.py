"""Model files: their format, the timm call that rebuilds a model, and starting from saved weights."""
