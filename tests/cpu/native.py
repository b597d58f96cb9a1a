from contextlib import contextmanager
from unittest.mock import patch

import torch

from fastbin.deploy.cpu.program import Program


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_natively(function, x, calls=1):
    """function(x), which must make this many native calls."""
    with patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as native:
        result = function(x)
    assert native.call_count == calls
    return result
