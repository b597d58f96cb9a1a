import pytest
import torch

from tests.training.children import forget_the_device


@pytest.fixture(autouse=True, scope="module")
def _runs_on_one_cpu_thread():
    """Bit-identical runs are promised on a CPU, at one number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    forget_the_device()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "1")
        yield
    forget_the_device()
    torch.set_num_threads(threads)
