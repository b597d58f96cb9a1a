"""Comparing an export with the model that it was made from.

One flipped code changes the rest of a low-bit net, so their outputs cannot simply be compared. The export runs
first, and its decisions are noted. The trained model then takes each decision itself, and goes on with the
export's. The two agree if every decision that differs was a close call, and the outputs are the same.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers import unfused
from fastbin.models.examples import Arguments, evaluating
from fastbin.ops import rules
from fastbin.ops.backend import use_backend, without_tf32
from fastbin.ops.quantize import as_images
from fastbin.quantizers import InputQuantizer

TOLERANCE = 1e-3
"""Relative to the size of a tensor. Float32 sums in another order differ by a hundredth of this."""
_STRAY_CODES = 1e-3  # the share that may follow from a rounding which is not replayed, such as a model's own
_STRAY_INTEGERS = 1e-2  # the same for outputs such as an argmax
_ABSOLUTE_TOLERANCE = 1e-7


class Call(NamedTuple):
    """One call of a module in a forward pass, counted from 0."""

    module: str
    number: int


class Decision(NamedTuple):
    """A quantizer's codes or values, or the result of a `Choice`."""

    result: Tensor
    slack: float = 0.0
    """How far the export may move a quantizer's input on purpose."""


class Pass(NamedTuple):
    """What an export computed: the tensors of its output, and its decisions on the way."""

    outputs: list[Tensor]
    decisions: dict[Call, Decision]


class Choice(nn.Module):
    """A discrete step other than quantizing, which the last bits of its inputs can change."""

    def is_as_good(self, other: Tensor, own: Tensor, *inputs: Tensor) -> bool:
        """Whether `other` is as good a result for these inputs as the module's `own`."""
        raise NotImplementedError


class Differs(FastbinError):
    """The export computes something else than the trained model."""


def flattened(outputs: Any) -> tuple[Any, list[Tensor]]:
    """A model's output as JSON, with a number in the place of each tensor, and the tensors in that order."""
    tensors: list[Tensor] = []

    def layout(part: Any) -> Any:
        if isinstance(part, Tensor):
            tensors.append(part)
            return len(tensors) - 1
        if isinstance(part, Mapping):
            return {str(key): layout(value) for key, value in part.items()}
        if dataclasses.is_dataclass(part):
            return layout(vars(part))
        return [*map(layout, part)] if isinstance(part, list | tuple) else None

    return layout(outputs), tensors


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object another attribute for a while, be that its own or one of its class."""
    is_inherited = isinstance(owner, nn.Module) and name not in vars(owner)
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if is_inherited else setattr(owner, name, before)


def run_plainly(model: nn.Module, inputs: Arguments, select: Callable[[Any], Any] = lambda x: x) -> list[Tensor]:
    """The tensors that `select` takes from the model's output: in evaluation, unfused, and in float32 or wider."""
    state = dict(chain(model.named_parameters(), model.named_buffers()))
    widened = {name: t.float() for name, t in state.items() if t.dtype in (torch.float16, torch.bfloat16)}
    inputs = inputs.to(model).map(lambda t: t.float() if widened and t.is_floating_point() else t.clone())
    backends: Any = torch.backends
    with ExitStack() as stack, evaluating(model), unfused(), use_backend("torch"), torch.random.fork_rng(devices=[]):
        stack.enter_context(without_tf32())
        for products in (backends.mkldnn.matmul, backends.mkldnn.conv):
            if products.fp32_precision in ("tf32", "bf16"):
                stack.enter_context(_replaced(products, "fp32_precision", "ieee"))
        if not widened:
            return flattened(select(inputs.call(model)))[1]
        return flattened(select(torch.func.functional_call(model, widened, inputs.args, inputs.kwargs)))[1]


def has_own_rounding(module: nn.Module) -> bool:
    """Whether it is a quantizer with a user's `forward`. It has no codes, so its values are what it decides."""
    return isinstance(module, InputQuantizer) and module.has_own_forward


def trained_name(name: str) -> str:
    """The name of an engine's module in the trained model."""
    return name.removesuffix("input_rule") + "input_quantizer" if name.endswith("input_rule") else name


@contextmanager
def _intercepted(model: nn.Module, on_codes: Callable[..., Tensor], on_result: Callable[..., Tensor]) -> Iterator[None]:
    """Pass what each quantizer is about to round, and the result of each other decision, through a function."""

    def intercept(name: str, module: Any, method: Any, handler: Any, numbers: Iterator[int], *inputs: Any) -> Any:
        return handler(Call(name, next(numbers)), module, method(*inputs), *inputs)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, Choice | InputQuantizer):
                by_result = isinstance(module, Choice) or has_own_rounding(module)
                method, handler = ("forward", on_result) if by_result else ("prepare", on_codes)
                wrapper = partial(intercept, trained_name(name), module, getattr(module, method), handler, count())
                stack.enter_context(_replaced(module, method, wrapper))
        yield


def _codes(quantizer: InputQuantizer, x: Tensor) -> Tensor:
    return rules.quantize(x if x.dim() == 4 else as_images(x), rules.columns(quantizer.grid()), quantizer.rule, False)[
        0
    ]


def record(engine: nn.Module, inputs: Arguments) -> Pass:
    """Run a PyTorch module, and note its decisions."""
    decisions = {}

    def on_codes(call: Call, quantizer: InputQuantizer, prepared: Tensor, _: Tensor) -> Tensor:
        decisions[call] = Decision(_codes(quantizer, prepared).to(torch.int8))
        return prepared

    def on_result(call: Call, _: nn.Module, result: Tensor, *__: Tensor) -> Tensor:
        decisions[call] = Decision(result.clone())
        return result

    with _intercepted(engine, on_codes, on_result):
        return Pass(run_plainly(engine, inputs), decisions)


def _size(x: Tensor) -> float:
    return float(x.double().square().mean().sqrt()) if x.numel() else 0.0


def require_finite(tensors: list[Tensor], what: str) -> None:
    """Refuse the export unless all values are finite. `what` begins the message."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise FastbinError(f"{what} is not finite, so the model cannot be exported.")


def _with_codes_of(decision: Decision, name: str, quantizer: InputQuantizer, x: Tensor, tolerance: float) -> Tensor:
    """x, moved wherever that is needed to give the export's codes."""
    require_finite([x], f"The input of {name}")
    own = _codes(quantizer, x)
    if decision.result.numel() != own.numel():
        raise Differs(f"The input of {name} has another shape")
    theirs = decision.result.to(own).reshape(own.shape)
    if theirs.equal(own):
        return x
    margin = tolerance * _size(x) + decision.slack
    strays = ((theirs < _codes(quantizer, x - margin)) | (theirs > _codes(quantizer, x + margin))).float().mean()
    if strays > _STRAY_CODES:
        raise Differs(f"{strays:.1%} of the codes at {name} are different")
    grid = rules.columns(quantizer.grid())
    centres = theirs * (1 + abs(grid.shift)) if rules.is_sign(quantizer.rule) else (theirs - grid.zero) * grid.scale
    return x.where((theirs == own).reshape(x.shape), centres.reshape(x.shape).to(x.dtype))


def _compare_outputs(found: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    require_finite(expected, "The model's output")
    require_finite(found, "The export's output")
    shapes, expected_shapes = ([list(tensor.shape) for tensor in tensors] for tensors in (found, expected))
    if shapes != expected_shapes:
        raise Differs(f"Its outputs have the shapes {shapes}, not {expected_shapes}")
    for theirs, own in zip(found, expected, strict=True):
        theirs = theirs.to(own)
        if not own.is_floating_point():
            if (share := (theirs != own).float().mean()) > _STRAY_INTEGERS:
                raise Differs(f"{share:.1%} of an output is different")
        elif (error := _size(theirs - own)) > tolerance * _size(own) + _ABSOLUTE_TOLERANCE:
            raise Differs(f"An output of size {_size(own):.3g} is off by {error:.3g}")


def compare(export: Pass, model: nn.Module, inputs: Arguments, tolerance: float = TOLERANCE) -> None:
    """Raise `Differs` unless the model computes from these inputs what the export did, bar close calls."""

    def on_codes(call: Call, quantizer: InputQuantizer, prepared: Tensor, _: Tensor) -> Tensor:
        if call not in export.decisions:  # no output depends on it
            return prepared
        return _with_codes_of(export.decisions[call], call.module, quantizer, prepared, tolerance)

    def on_result(call: Call, module: nn.Module, own: Tensor, *inputs: Tensor) -> Tensor:
        if call not in export.decisions:
            return own
        require_finite([own], f"The output of {call.module}")
        theirs = export.decisions[call].result.to(own)
        if theirs.numel() != own.numel():
            raise Differs(f"The output of {call.module} has another shape")
        theirs = theirs.reshape(own.shape)
        if isinstance(module, Choice):
            agrees = module.is_as_good(theirs, own, *inputs)
        else:
            agrees = int(((theirs - own).abs() > tolerance * _size(own)).sum()) <= max(_STRAY_CODES * own.numel(), 1)
        if not agrees:
            raise Differs(f"It decides differently at {call.module}")
        return theirs

    with _intercepted(model, on_codes, on_result):
        _compare_outputs(export.outputs, run_plainly(model, inputs), tolerance)
