"""The ranked list of training runs behind docs/results.md, and the command that runs it."""
