"""What the machine can do at best, from which the floors follow."""

from functools import partial

import torch

from bench.rows import Row
from bench.tasks import Job, Settings, Task, rounded
from bench.timing import time_call
from bench.turns import take_turn


def ceiling_job(settings: Settings) -> Job:
    return [Task("ceilings", "machine", "PyTorch", partial(measure_ceilings, settings))]


def measure_ceilings(settings: Settings) -> Row:
    """Bytes read and written by a large copy, and operations of large products, each in a second."""
    device = settings.device
    count, side = settings.sized((2**28, 8192), (2**26, 1024), (2**10, 32))
    take_turn()
    source, target = torch.rand(count, device=device), torch.empty(count, device=device)
    left, right = torch.randn(2, side, side, dtype=settings.dtype, device=device)
    left_codes, right_codes = torch.randint(-128, 128, (2, side, side), dtype=torch.int8, device=device)
    calls = {
        "bytes_per_s": (2 * source.nbytes, lambda: target.copy_(source)),
        "float_operations_per_s": (2 * side**3, lambda: left @ right.T),
        "integer_operations_per_s": (2 * side**3, lambda: torch._int_mm(left_codes, right_codes.T)),
    }
    return {
        name: rounded(1000 * amount / time_call(call, device, settings.seconds / 2).median_ms)
        for name, (amount, call) in calls.items()
    }
