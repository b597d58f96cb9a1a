"""The `fastbin` command."""
