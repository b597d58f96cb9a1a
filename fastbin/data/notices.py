"""Decisions about the data that the user should see."""

import logging
import os

logger = logging.getLogger("fastbin.data")


def announce(message: str) -> None:
    """Say, once for all ranks, something that holds on all of them."""
    if os.environ.get("RANK", "0") == "0":
        logger.warning(message)
