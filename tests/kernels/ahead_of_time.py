"""Compile, with no GPU, exactly the kernels that a piece of code would launch.

`compile_launches(workload, target)` calls a module-level function in a fresh process, where launches
compile for the target instead of running. The workload uses uninitialised CPU tensors of real sizes
under the triton backend, so each kernel gets the specialisation that it would get on a card.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_89": ("cuda", 89, 32),
    "sm_90": ("cuda", 90, 32),
    "gfx942": ("hip", "gfx942", 64),
}
SHARED_MEMORY = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
ROOT = Path(__file__).parents[2]


def compile_launches(workload, target):
    """One record per distinct kernel: name, assembly (PTX or AMDGCN), spilled and shared (bytes)."""
    module = ".".join(Path(workload.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    command = [sys.executable, "-m", "tests.kernels.ahead_of_time", module, workload.__name__, target]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    kernels = [SimpleNamespace(**record) for record in json.loads(done.stdout.splitlines()[-1])]
    assert kernels, "the workload launched nothing"
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[target], f"{kernel.name} needs {kernel.shared} shared bytes"
    return kernels


def _describe(kernel):
    import triton

    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        spilled = int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", assembly)[1])
    else:
        assembly = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
        spilled = int(re.search(rb"STACK:(\d+)", usage)[1])
    return {"name": kernel.name, "assembly": assembly, "spilled": spilled, "shared": kernel.metadata.shared}


def _main(module, function, target):
    import triton
    from triton.backends.compiler import GPUTarget

    from fastbin.ops import backend

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    backend._INTERPRETED = True  # lets CPU tensors through
    with backend.use_backend("triton"):
        getattr(import_module(module), function)()
    print(json.dumps([_describe(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
