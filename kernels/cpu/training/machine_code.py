"""From traced instructions to a function's address, by Numba's LLVM.

Traced code is vector code already. One light pass over it takes a tenth of a second, so it skips Numba's front end.
"""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite
from llvmlite import binding, ir
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from fastbin.caches import cache_folder
from fastbin.kernels.cpu.compiling import source_digest
from fastbin.kernels.cpu.target import FEATURES
from fastbin.kernels.cpu.tracing import emitting

_TAKES_A_POINTER = ir.FunctionType(ir.VoidType(), [ir.IntType(64).as_pointer()])
_CHECKSUM_BYTES = 32


def _cpu_name() -> str:
    return config.CPU_NAME or binding.get_host_cpu_name()  # type: ignore[attr-defined]


def _new_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target, features = binding.Target.from_triple(binding.get_process_triple()), sorted(FEATURES)
    listed = ",".join(f"+{feature}" for feature in features)
    if config.CPU_FEATURES is None:  # type: ignore[attr-defined]
        listed = binding.get_host_cpu_features().flatten()  # a virtual machine may lack what its CPU's name implies
    return target.create_target_machine(_cpu_name(), listed, opt=2, reloc="static", codemodel="jitdefault", jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _loader() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())  # it takes the machine over


def _compile(name: str, trace: Callable[[ir.Value], None]) -> bytes:
    module = ir.Module()
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    function = ir.Function(module, _TAKES_A_POINTER, name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    with emitting(builder):
        trace(function.args[0])
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(parsed, passes)
    return _machine().emit_object(parsed)


@global_compiler_lock
def address_of(description: str, trace: Callable[[ir.Value], None]) -> int:
    """A function of one pointer, whose body `trace` emits. It is kept on disk under `description`, which is unique."""
    identity = repr((description, _cpu_name(), sorted(FEATURES), llvmlite.__version__, source_digest()))
    name = f"kernel_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    path, stored = cache_folder() / "kernels" / f"{name}.o", b""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != hashlib.sha256(code).digest():
        code = _compile(name, trace)
        with contextlib.suppress(OSError):  # with no folder to write to, each process compiles
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(path)
    _loader().add_object_file(binding.ObjectFileRef.from_data(code))
    _loader().finalize_object()
    return _loader().get_function_address(name)
