"""Where fastbin keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """FASTBIN_CACHE, or `fastbin` in the user's cache folder. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fastbin"
    return Path(os.environ.get("FASTBIN_CACHE") or default).expanduser()
