"""A process that runs tasks for the runner, and reports over a socket. It ends at the first that fails."""

import gc
import sys
import traceback
from multiprocessing.connection import Connection

import torch

from bench import turns
from fastbin.training.host import keep_freed_memory


def work(runner: Connection) -> None:
    turns.runner = runner
    keep_freed_memory()  # as the recipes do, so for the peers too
    plan, settings, names = runner.recv()
    tasks = {task.name: task for job in plan(settings) for task in job}
    gc.freeze()  # or each collection would walk over all that PyTorch has imported
    for name in names:
        print(f"--- {name}", flush=True)
        try:
            row = tasks[name].measure()
        except Exception as error:  # after an error on a GPU, nothing more that this process does can be trusted
            traceback.print_exc()
            lines = f"{type(error).__name__}: {error}".splitlines()
            runner.send(("failed", " ".join(lines[:2])[:300]))
            return
        if "compiled" in name:
            torch.compiler.reset()
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        turns.end_turn()
        runner.send(("row", row | {"threads": torch.get_num_threads()}))


if __name__ == "__main__":
    work(Connection(int(sys.argv[1])))
