"""The places that labelled images come from."""
