"""Run by test_other_cpus.py, with Numba set to another CPU. Prints the assembly of its convolutions as JSON.

python -m tests.cpu.other_cpu TRIPLE NAME
"""

import json
import sys

import torch
from llvmlite import binding as llvm
from llvmlite import ir
from numba import int64

import fastbin
from fastbin.deploy import freeze
from fastbin.deploy.cpu.native import programs_of
from fastbin.kernels.cpu import target, vectors
from fastbin.kernels.cpu.inference.heads import Convolution
from fastbin.kernels.cpu.inference.steps import emit_task, split
from fastbin.kernels.cpu.tracing import Value, emitting
from fastbin.layers import QuantConv2d
from tests.cpu.native import assert_agrees, check_exact, engine_of, quantizers, run_natively
from tests.deploy.trained import SHALLOW, images, trained

LAYERS = {  # scheme, inputs, outputs, groups
    "bits": ("bnn", 161, 21, 1),
    "steps": ("bbg", 33, 40, 1),
    "bytes": ("w8a8", 67, 21, 1),
    "small bytes": ("w7a8", 67, 21, 1),
    "depthwise": ("w8a8", 21, 21, 21),
}


def assembly(engine, triple, name):
    (program,) = programs_of(engine).by_input.values()
    step = next(step for step in program.plan.steps if isinstance(step.head, Convolution))
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3), "step")
    with emitting(builder := ir.IRBuilder(function.append_basic_block())):
        emit_task(step.rows, step.lanes, split(step)[0], *(Value(int64, 0, each) for each in function.args))
    builder.ret_void()
    machine = llvm.Target.from_triple(triple).create_target_machine(name)
    return machine.emit_assembly(llvm.parse_assembly(str(function.module)))


def main(triple, name):
    torch.manual_seed(0)
    engines = {}
    for kind, (scheme, inputs, outputs, groups) in LAYERS.items():
        layer = QuantConv2d(inputs, outputs, 3, padding=1, groups=groups, **quantizers(scheme))
        x = torch.randn(2, inputs, 5, 6)
        x[1], layer.weight.data[0], layer.weight.data[1] = x.max(), -1, 1  # the largest sums
        check_exact(engines.setdefault(kind, engine_of(layer, x)), x)
    with fastbin.use_backend("torch"):
        model = trained("w4a4", "resnet18", 32, **SHALLOW)
        expected = model(images(size=32))
    assert_agrees(run_natively(freeze(model), images(size=32)), expected)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if target.has_arm_dot_product(triple, name, ""):
        vectors.FEATURES |= {"dotprod"}
    assert not target.has_arm_dot_product(triple, "cortex-a53", "")
    print(json.dumps({kind: assembly(engines[kind], triple, name) for kind in ("bits", "bytes", "small bytes")}))


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
