"""The ranked list of training runs behind bench/accuracy.md, and the command that runs it."""
