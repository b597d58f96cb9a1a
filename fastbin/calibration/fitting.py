"""Fitting a model's layers one by one, each to the float model's output on the input that it will really get."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from einops import rearrange, reduce
from torch import Tensor, nn

from fastbin.calibration.input_scales import Histogram, InputScales
from fastbin.calibration.moments import Moments, Pixels, Regression, patches
from fastbin.calibration.passes import Call, Passes
from fastbin.calibration.progress import progress
from fastbin.calibration.ranges import Usage
from fastbin.calibration.rounding import Levels, fit_filters, round_plainly
from fastbin.calibration.samples import Chunk
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, batched_weights, quantized_layers
from fastbin.models.conversion.convert import plan_of
from fastbin.ops.rules import SCALE, in_steps
from fastbin.quantizers.fit import weight_units
from fastbin.quantizers.learned import LsqInput, LsqWeight, PactInput
from fastbin.quantizers.minmax import MinMaxInput, MinMaxWeight
from fastbin.quantizers.unit_interval import DorefaInput, DorefaWeight

_FITTED_KINDS = (MinMaxInput, LsqInput, PactInput, DorefaInput, MinMaxWeight, LsqWeight, DorefaWeight)
_ROWS_PER_UNKNOWN, _FEWEST_ROWS, _MOST_ROWS = 128, 8192, 32768
_LONGEST_REFITTED = 10_000  # weights in a filter, whose square the regression needs in memory
_FEWEST_SAMPLES = 128
_WAITING_NUMBERS = 2**26  # in one tensor over all waiting passes, of which a model holds a few at a time
_COUNTED_NUMBERS = 2**23  # for a histogram
_UNRELATED = 0.2  # a correlation below this between the two models' inputs means that their rows are not the same


def can_fit(layer: QuantLayer) -> bool:
    """Whether its quantizers are fastbin's own uniform ones, of 2 bits or more."""
    is_plain = all(
        type(each) in _FITTED_KINDS and each.enabled and int(each.bits) > 1 and not each.has_own_forward
        for each in layer.quantizers
    )
    return bool(layer.quantizers) and is_plain and layer.starts_with_product and layer.ends_with_product


@dataclass(frozen=True)
class _Source:
    """A layer's calls, and about how many pixels they have in all."""

    calls: Callable[[], Iterator[Call]]
    input_pixels: float
    output_pixels: float


def fit_layers(model: nn.Module, chunks: list[Chunk], usage: dict[QuantLayer, Usage]) -> None:
    """Give each of these layers a fit. `usage` lists them in the order that they run."""
    names = {layer: name for name, layer in quantized_layers(model).items()}
    sizes = list(accumulate(chunk.size for chunk in chunks))
    largest = [use.largest for use in usage.values()]
    by_channel = plan_of(model).scheme.placement == "inputs"  # or else shortcuts share a layer's grid
    calls, used = {layer: use.calls for layer, use in usage.items()}, 1
    with Passes(model, chunks, calls) as passes, ExitStack() as cached:
        for index, (layer, use) in enumerate(progress(usage.items(), "Fitting", "layer")):
            # Early layers have many pixels and need few images. Later ones need many, whose tensors are then small.
            wanted = max(_rows_for(layer) / use.output_pixels, _FEWEST_SAMPLES)
            affordable = _WAITING_NUMBERS / max(largest[max(index - 3, 0) :])
            used = max(used, min(sum(size < wanted for size in sizes) + 1, sum(size <= affordable for size in sizes)))
            count = sizes[used - 1]
            source = _Source(partial(passes.calls, layer, used), count * use.input_pixels, count * use.output_pixels)
            parts = _fit(layer, source, by_channel)
            if parts is not None and not all(part.isfinite().all() for part in parts.values()):
                raise FastbinError(f"Cannot calibrate {names[layer]}: its weights or its input are not finite.")
            layer.set_fit(parts)
            passes.finish(layer)
            cached.enter_context(batched_weights(layer))


def _rows_for(layer: QuantLayer) -> int:
    return min(max(_ROWS_PER_UNKNOWN * layer.latent_weight()[0].numel(), _FEWEST_ROWS), _MOST_ROWS)


def _fit(layer: QuantLayer, source: _Source, by_channel: bool) -> dict[str, Tensor] | None:
    """The buffers of the layer's `LayerFit`, or None if no image reaches it."""
    if next(source.calls(), None) is None:
        return None
    latent = layer.latent_weight().float()
    parts = {"widths": torch.stack([each.bits for each in layer.quantizers]).float()}
    scales = None
    if (inputs := layer.input_quantizer) is not None:
        by_channel = by_channel and layer.weight_quantizer is not None
        scales = _input_scales(layer, latent, source, by_channel)
        parts |= {"input_scale": scales.scale, "input_zero": latent.new_tensor(scales.zero)}
        if isinstance(inputs, LsqInput | PactInput):
            parts["input_anchor"] = inputs.grid_of(inputs.range.current())[0, SCALE].clone()
    return parts if layer.weight_quantizer is None else parts | _weight_parts(layer, latent, source, scales)


def _input_scales(layer: QuantLayer, latent: Tensor, source: _Source, by_channel: bool) -> InputScales:
    assert layer.input_quantizer is not None
    importance = reduce(latent.square(), "(group o) i y x -> (group i)", "sum", group=getattr(layer, "groups", 1))
    histogram, generator = Histogram(len(importance), latent.device), torch.Generator().manual_seed(0)
    share = _COUNTED_NUMBERS / (source.input_pixels * len(importance))
    for call in source.calls():
        histogram.add(Pixels.drawn(call.input, share, generator).of(call.input))
    is_depthwise = latent.shape[1] == 1
    return histogram.best_scales(int(layer.input_quantizer.bits), None if is_depthwise else importance, by_channel)


def _weight_parts(layer: QuantLayer, latent: Tensor, source: _Source, scales: InputScales | None) -> dict[str, Tensor]:
    quantizer, groups = layer.weight_quantizer, getattr(layer, "groups", 1)
    assert quantizer is not None
    levels = Levels(int(quantizer.bits), -0.5 if isinstance(quantizer, DorefaWeight) else 0.0)
    has_bias = not getattr(layer, "transposed", False)  # whose products overlap before its bias is added
    data = _regression(layer, latent, source, scales, has_bias) if latent[0].numel() <= _LONGEST_REFITTED else None
    # The regression is on the input's codes, so the filters take up its scales.
    input_scale = latent.new_ones(1) if scales is None else scales.scale
    absorbed = latent / weight_units(input_scale[:1].reciprocal().expand(len(latent)), input_scale, latent.shape[1])
    filters = rearrange(absorbed, "(group o) i y x -> group o (y x i)", group=groups)
    rounded = round_plainly(filters, levels) if data is None else fit_filters(filters, data, levels)
    scale = rounded.scale.flatten() / input_scale[0]
    steps = rearrange(rounded.levels, "group o (y x i) -> (group o) i y x", y=latent.shape[2], x=latent.shape[3])
    change = (steps * weight_units(scale, input_scale, latent.shape[1]) - latent).contiguous()
    parts = {"weight_scale": scale, "weight_change": torch.empty_like(latent).copy_(change)}
    if has_bias and data is not None:
        means = (rounded.levels @ data.input_mean[:, :, None])[:, :, 0] * rounded.scale
        parts["bias_change"] = (data.target_mean - means).flatten()
    if levels.zero:
        parts["weight_zero"] = latent.new_full((1,), levels.zero)
    if (step := quantizer.learned_step(layer.latent_weight())) is not None:
        parts["weight_anchor"] = step.clone()
    return parts


def _regression(
    layer: QuantLayer, latent: Tensor, source: _Source, scales: InputScales | None, centred: bool
) -> Regression:
    moments, generator = Moments(), torch.Generator().manual_seed(0)
    share, zero = _rows_for(layer) / source.output_pixels, 0 if scales is None else scales.zero
    bias = None if layer.product_bias is None else layer.product_bias.float()
    for call in source.calls():
        x, geometry = call.input.float(), layer.geometry(call.input)
        is_paired = call.float_output is not None and _are_alike(call.input, call.float_input)
        output = call.float_output if is_paired else geometry.convolve(x, latent, bias)
        assert output is not None
        pixels = Pixels.drawn(output, share, generator)
        targets = pixels.of(output) if bias is None else pixels.of(output) - bias
        if scales is not None:
            half, steps = 2 ** (int(layer.quantizers[-1].bits) - 1), in_steps(x, scales.scale[:, None, None])
            x = steps.round_().add_(zero).clamp_(-half, half - 1).to(torch.int8)
        seen = patches(x, geometry, (latent.shape[2], latent.shape[3]), pixels, padding=zero)
        moments.add(seen, rearrange(targets, "pixel (group o) -> group pixel o", group=geometry.groups))
    return moments.regression(zero, centred)


def _are_alike(x: Tensor, other: Tensor | None) -> bool:
    """False where the two models chose other tokens or regions, so that one's output is no target for the other."""
    if other is None:
        return False
    rows = [each.movedim(1, -1)[:: max(len(x) // 256, 1), ::4, ::4].flatten(0, 2).float() for each in (x, other)]
    ours, theirs = ((each - each.mean(0)).flatten() for each in rows)
    return bool(ours @ theirs >= _UNRELATED * ours.norm() * theirs.norm())
