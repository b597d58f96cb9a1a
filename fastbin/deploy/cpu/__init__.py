"""The CPU engine: a packed model is traced into a graph, planned for one image size, and run in one native call."""
