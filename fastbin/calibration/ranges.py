"""One pass over all the batches in float, which sets the min-max ranges and shows how each layer is used."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from fastbin.calibration.passes import in_float, intercepted, product
from fastbin.calibration.progress import progress
from fastbin.calibration.samples import Samples, read_batches
from fastbin.layers import QuantLayer
from fastbin.models.examples import Arguments
from fastbin.models.precision import frozen_ranges, observe_ranges
from fastbin.ops.conv import Convolved


@dataclass
class Usage:
    """How a layer is used. The sizes are for one sample."""

    calls: int = 0
    """In one pass, at most."""
    input_pixels: float = 0
    output_pixels: float = 0
    """Over all of its calls. A linear layer's pixels are its rows."""
    largest: float = 0
    """The most numbers in its input or its output."""


@dataclass(frozen=True)
class Observed:
    usage: dict[QuantLayer, Usage]
    """Of the watched layers that ran, in the order of their first calls."""
    input_range: list[float] | None
    """The lowest and the highest value, if the model takes one tensor of floats."""


def observe(
    model: nn.Module, batches: Iterable[object], watched: Collection[QuantLayer], samples: Samples | None
) -> Observed:
    """Set each range to the extremes over the batches, and offer each batch to `samples`."""
    usage: dict[QuantLayer, Usage] = {}
    calls: Counter[QuantLayer] = Counter()
    extremes: list[float] = []
    size = count = 0

    def note(layer: QuantLayer, x: Tensor) -> Convolved:
        result, use = product(layer, x), usage.setdefault(layer, Usage())
        calls[layer] += 1
        use.calls = max(use.calls, calls[layer])
        use.input_pixels += x[:, 0].numel()
        use.output_pixels += result.output[:, 0].numel()
        use.largest = max(use.largest, x.numel() / size, result.output.numel() / size)
        return result

    def next_batch() -> Arguments | None:
        with frozen_ranges(model):  # reading a batch may take trial passes
            batch = next(reader, None)
            if batch is not None and samples is not None:
                samples.add(batch)
        return batch

    reader = iter(progress(read_batches(model, batches), "Measuring ranges", "batch"))
    with observe_ranges(model), in_float(watched):
        while (batch := next_batch()) is not None:
            size = batch.batch_size
            count += size
            if len(tensors := batch.tensors()) == 1 and tensors[0].is_floating_point():
                extremes += [end.item() for end in tensors[0].aminmax()]
                extremes = [min(extremes), max(extremes)]
            calls.clear()
            with intercepted(watched, note):
                batch.call(model)
    for use in usage.values():
        use.input_pixels, use.output_pixels = use.input_pixels / count, use.output_pixels / count
    return Observed({layer: use for layer, use in usage.items() if use.output_pixels}, extremes or None)
