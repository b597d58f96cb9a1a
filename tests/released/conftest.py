from tests.training.conftest import _runs_on_one_cpu_thread  # noqa: F401
