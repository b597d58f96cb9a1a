"""Forward passes of the float and the quantized model, side by side, that wait at each layer until it is fitted.

Each pass is a coroutine around the model's own `forward`, so any model will do, and it runs once in all.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from typing import Any, NamedTuple

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch import Tensor, nn

from fastbin.calibration.samples import Chunk
from fastbin.layers import QuantLayer
from fastbin.models.examples import Arguments
from fastbin.ops.conv import Convolved


class Call(NamedTuple):
    """One call of a layer. All are [N, C, H, W]."""

    input: Tensor
    """As the layers that are fitted so far produce it."""
    float_input: Tensor | None
    float_output: Tensor | None
    """None if the float model made no such call."""


class _Stop(NamedTuple):
    layer: QuantLayer
    input: Tensor
    output: Tensor | None


@contextmanager
def in_float(layers: Iterable[QuantLayer]) -> Iterator[None]:
    """Switch these layers' quantizers off."""
    quantizers = [each for layer in layers for each in layer.quantizers if each.enabled]
    for quantizer in quantizers:
        quantizer.enabled = False
    try:
        yield
    finally:
        for quantizer in quantizers:
            quantizer.enabled = True


@contextmanager
def intercepted(layers: Collection[QuantLayer], run: Callable[[QuantLayer, Tensor], Convolved]) -> Iterator[None]:
    """Let `run(layer, x)` stand in for each layer's product. It finds the real one in `product`."""
    for layer in layers:
        layer.convolve = lambda x, *_, layer=layer, **__: run(layer, x)  # type: ignore[method-assign, misc]
    try:
        yield
    finally:
        for layer in layers:
            del layer.convolve


def product(layer: QuantLayer, x: Tensor) -> Convolved:
    return type(layer).convolve(layer, x)


class _Pass(greenlet):
    """One forward pass, which stops at each call of a layer in `stops`: in float after it, and otherwise before."""

    def __init__(self, model: nn.Module, arguments: Arguments, stops: Collection[QuantLayer], is_float: bool) -> None:
        super().__init__(lambda: self._forward(model, arguments))
        self.gr_context = copy_context()
        self.stops, self.is_float = stops, is_float
        self.stop: _Stop | None = None

    def _forward(self, model: nn.Module, arguments: Arguments) -> None:
        arguments.call(model)

    def advance(self) -> None:
        self.stop = None
        self.stop = self.switch()

    def close(self) -> None:
        self.stop = None
        if self:  # begun, and not ended
            self.throw(GreenletExit)


def _stopping(layer: QuantLayer, x: Tensor) -> Convolved:
    running: Any = getcurrent()
    if layer not in running.stops:
        return product(layer, x)
    result = product(layer, x) if running.is_float else None
    running.parent.switch(_Stop(layer, x, result and result.output))
    return result or product(layer, x)


class Passes:
    """Gives each layer's calls, for layers in the order that they run. Use it in a `with` block.

    A layer that runs several times in a pass needs whole passes of its own. So does every layer of a model
    that keeps tensors on itself between layers, whose waiting passes would mix them up.

    Args:
        calls: How often each layer to fit is called in one pass, at most.
    """

    def __init__(self, model: nn.Module, chunks: list[Chunk], calls: dict[QuantLayer, int]) -> None:
        self._model, self._chunks, self._counts = model, chunks, calls
        self._unfitted = set(calls)
        self._pairs: list[list[_Pass]] = []

    def __enter__(self) -> "Passes":
        with ExitStack() as stack:
            stack.enter_context(intercepted(self._counts, _stopping))
            self._may_wait = self._waiting_is_harmless()
            self._interception = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for each in (each for pair in self._pairs for each in pair):
            each.close()
        self._interception.close()

    def finish(self, layer: QuantLayer) -> None:
        """The layer is fitted: from now on it quantizes, and no pass stops at it."""
        self._unfitted.remove(layer)

    def calls(self, layer: QuantLayer, chunks: int) -> Iterator[Call]:
        """The layer's calls on the first `chunks` chunks. They may be asked for again until it is finished."""
        for index, chunk in enumerate(self._chunks[:chunks]):
            if self._may_wait and self._counts[layer] == 1:
                floats, quantized = ([stop] if stop and stop.layer is layer else [] for stop in self._waiting(index))
            else:
                floats, quantized = (self._whole_pass(chunk.arguments(), layer, is_float) for is_float in (True, False))
            for number, stop in enumerate(quantized):
                is_paired = len(floats) == len(quantized) and floats[number].input.shape == stop.input.shape
                if stop.input.numel():
                    yield Call(stop.input, *(floats[number][1:] if is_paired else (None, None)))

    def _waiting(self, index: int) -> tuple[_Stop | None, ...]:
        """Where this chunk's float and quantized passes meet their next unfitted layer."""
        if index == len(self._pairs):
            chunk = self._chunks[index]
            self._pairs.append([_Pass(self._model, chunk.arguments(), self._unfitted, f) for f in (True, False)])
        for each in self._pairs[index]:
            if not each.dead and (each.stop is None or each.stop.layer not in self._unfitted):
                self._advance(each)
        return tuple(each.stop for each in self._pairs[index])

    def _advance(self, running: _Pass) -> None:
        with in_float(self._counts if running.is_float else self._unfitted):
            running.advance()

    def _whole_pass(self, arguments: Arguments, layer: QuantLayer, is_float: bool) -> list[_Stop]:
        running, stops = _Pass(self._model, arguments, {layer}, is_float), []
        self._advance(running)
        while (stop := running.stop) is not None:
            stops.append(_Stop(layer, stop.input.clone(), None if stop.output is None else stop.output.clone()))
            self._advance(running)
        return stops

    def _waiting_is_harmless(self) -> bool:
        """Whether a pass shows its layers the same inputs while another runs in step with it."""
        chunk = self._chunks[0].first()
        alone: list[Tensor] = []
        in_company: list[Tensor] = []
        with suppress(Exception):  # of a model that finds the other pass's tensors
            for others, seen in enumerate((alone, in_company)):
                inputs = [chunk.arguments(), chunk.arguments().map(lambda x: x / 2 if x.is_floating_point() else x)]
                passes = [_Pass(self._model, each, self._unfitted, True) for each in inputs[: 1 + others]]
                while alive := [each for each in passes if not each.dead]:
                    for each in alive:
                        self._advance(each)
                    if passes[0].stop is not None:
                        seen.append(passes[0].stop.input.abs().sum(dtype=torch.float32))
            return torch.stack(alone).allclose(torch.stack(in_company), rtol=1e-4)
        return False
