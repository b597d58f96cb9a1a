"""Real processes at little cost: each is forked from one server that has imported torch."""

import multiprocessing
import os
import socket
import time

import torch
from accelerate.state import AcceleratorState

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fastbin.training", "matplotlib.figure", "sklearn.datasets", "torch._dynamo"])
PATIENCE = 240


def spawn(function, *args, environment=None):
    child = _CONTEXT.Process(target=_enter, args=(environment or {}, function, args))
    child.start()
    return child


def exit_code(child):
    child.join(PATIENCE)
    if child.is_alive():
        child.kill()
        raise TimeoutError("the child process did not end")
    return child.exitcode


def on_ranks(world_size, function, *args):
    """Run `function` as each rank of a gloo group on the loopback interface. Returns the exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
    }
    children = [
        spawn(function, *args, environment=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in range(world_size)
    ]
    try:
        return [exit_code(child) for child in children]
    finally:
        for child in children:
            child.kill()


def forget_the_device():
    """Accelerate chooses it once for a whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def _enter(environment, function, args):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.environ.update(ACCELERATE_USE_CPU="1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    function(*args)
