"""Evaluation protocols, downstream tasks and figures."""
