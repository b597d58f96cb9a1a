"""Turning a float model into a quantized one: what a pass shows of it, the plan, and carrying that out."""
