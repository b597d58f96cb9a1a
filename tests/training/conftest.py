import pytest
import torch
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True, scope="module")
def _runs_on_one_cpu_thread():
    """Bit-identical runs are promised on a CPU, at one number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "1")
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.set_num_threads(threads)
