"""A table of what each layer of a model runs as."""

from dataclasses import dataclass
from math import prod
from typing import Any

from torch import nn

from fastbin.layers import QuantLayer
from fastbin.layers.modules import obstacle
from fastbin.models.conversion.convert import plan_of
from fastbin.models.conversion.plan import why_not_run
from fastbin.models.conversion.probe import WEIGHTED, LayerUse, fixed_image_size, probe
from fastbin.models.precision import full_precision, modules_of
from fastbin.quantizers import Quantizer, RunningRange
from fastbin.schemes.names import FLOAT_BITS


@dataclass(frozen=True)
class LayerSummary:
    name: str
    weight_bits: int
    activation_bits: int
    weights: int
    macs: int | None
    """Multiply-accumulates for one input; None if the model could not be run or the layer was not called."""
    note: str
    """Why the layer stayed float, or what was added to it."""

    @property
    def is_quantized(self) -> bool:
        return min(self.weight_bits, self.activation_bits) < FLOAT_BITS

    @property
    def size(self) -> int:
        """Bytes of its weights when packed."""
        return (self.weights * self.weight_bits + 7) // 8


@dataclass(frozen=True, repr=False)
class Summary:
    scheme: str
    layers: list[LayerSummary]
    other_parameters: int
    input_shape: list[int] | None

    @property
    def size(self) -> int:
        """Bytes of all parameters, with the weights packed."""
        return sum(layer.size for layer in self.layers) + self.other_parameters * FLOAT_BITS // 8

    def __repr__(self) -> str:
        rows = [("layer", "W", "A", "weights", "KiB", "MMAC", "note")]
        for layer in self.layers:
            macs = "-" if layer.macs is None else f"{layer.macs / 1e6:,.2f}"
            bits = str(layer.weight_bits), str(layer.activation_bits)
            rows.append((layer.name, *bits, f"{layer.weights:,}", f"{layer.size / 1024:,.1f}", macs, layer.note))
        widths = [max(len(row[index]) for row in rows) for index in range(6)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:6], widths[1:]), row[6]]).rstrip() for row in rows
        ]
        quantized = [layer for layer in self.layers if layer.is_quantized]
        count = f"{len(quantized)} of {len(self.layers)} layers quantized"
        lines.append(f"{self.scheme}: {count}, {self.size / 1e6:.2f} MB packed")
        if total := sum(layer.macs or 0 for layer in self.layers):
            share = sum(layer.macs or 0 for layer in quantized) / total
            shape = "x".join(map(str, self.input_shape[1:])) if self.input_shape else "example"
            lines.append(f"{total / 1e6:,.1f} MMAC for one {shape} input, {share:.1%} of them quantized")
        else:
            lines.append("The model was not run, so the table is unchecked: pass an example input.")
        return "\n".join(lines)


def _bits(quantizer: Quantizer | None, runs: bool) -> int:
    return int(quantizer.bits) if runs and quantizer is not None and quantizer.enabled else FLOAT_BITS


def _note(layer: QuantLayer, use: LayerUse | None) -> str:
    if reason := why_not_run(use):
        return reason
    inputs, weights = layer.input_quantizer, layer.weight_quantizer
    notes = {
        "input standardised": inputs is not None and inputs.standardize,
        "bypass": hasattr(layer, "bypass"),
        "unit gain": weights is not None and weights.gain is not None,
        "not calibrated": inputs is not None and not all(r.is_calibrated for r in modules_of(inputs, RunningRange)),
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _macs(layer: Any, use: LayerUse, weights: int) -> int:
    channels = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
    spread = prod(layer.stride) if getattr(layer, "transposed", False) else 1
    return sum(map(prod, use.outputs)) * weights // (channels * spread)


def summary(model: nn.Module, example: Any = None) -> Summary:
    """Per layer: bits, size and operations, or why it stayed float. The model is run once to check this."""
    plan = plan_of(model)
    with full_precision(model):
        # A transformer's size may have been changed since it was converted.
        seen = probe(model, example if example is not None or fixed_image_size(model) else plan.input_shape)
    rows = []
    for name, layer in model.named_modules():
        own = [tensor for key, tensor in layer.named_parameters(recurse=False) if "weight" in key]
        if not isinstance(layer, WEIGHTED) and not any(tensor.squeeze().dim() > 1 for tensor in own):
            continue
        use = seen.uses.get(layer) if seen else None
        weights = sum(tensor.numel() for tensor in own)
        macs = None
        if seen and use and use.outputs:
            macs = _macs(layer, use, weights) // seen.batch_size
        if isinstance(layer, QuantLayer):
            runs = use is None or bool(use.outputs)
            bits = _bits(layer.weight_quantizer, runs), _bits(layer.input_quantizer, runs)
            rows.append(LayerSummary(name, *bits, weights, macs, _note(layer, use)))
        else:
            reason = plan.kept_float.get(name) or obstacle(layer) or ("added later" if plan.layers else "")
            rows.append(LayerSummary(name, FLOAT_BITS, FLOAT_BITS, weights, macs, reason))
    others = sum(parameter.numel() for parameter in model.parameters()) - sum(row.weights for row in rows)
    return Summary(plan.scheme.name, rows, others, seen.shape if seen else None)
