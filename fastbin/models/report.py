"""A table of what each layer of a model runs as."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fastbin.layers import QuantLayer
from fastbin.layers.attention import opened_attentions
from fastbin.layers.derived import has_derived_weights, plain_copy
from fastbin.layers.modules import obstacle, weight_count
from fastbin.models.conversion.convert import Overrides, plan_of, quantize
from fastbin.models.conversion.plan import why_not_run
from fastbin.models.conversion.probe import WEIGHTED, LayerUse, probe
from fastbin.models.examples import unwrapped
from fastbin.models.precision import full_precision, modules_of
from fastbin.quantizers import Quantizer, RunningRange
from fastbin.schemes import Scheme
from fastbin.schemes.names import FLOAT_BITS


@dataclass(frozen=True)
class LayerSummary:
    """One row of a `Summary`. A width of 32 stands for float."""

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
    """What `summary` returns. It prints as a table with a row for each of `layers`."""

    scheme: str
    layers: list[LayerSummary]
    other_parameters: int
    input_shape: list[int] | None
    other_products: dict[str, int]
    """By module, the multiply-accumulates that it does in float outside any layer, as attention does."""

    @property
    def macs(self) -> int:
        """All multiply-accumulates for one input."""
        return sum(layer.macs or 0 for layer in self.layers) + sum(self.other_products.values())

    @property
    def quantized_share(self) -> float:
        """The share of `macs`, from 0 to 1, that is in quantized layers."""
        return sum(layer.macs or 0 for layer in self.layers if layer.is_quantized) / max(self.macs, 1)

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
        for name, products in self.other_products.items():
            floats = (str(FLOAT_BITS),) * 2
            rows.append(
                (name or "the model", *floats, "-", "-", f"{products / 1e6:,.2f}", "products outside any layer")
            )
        widths = [max(len(row[index]) for row in rows) for index in range(6)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:6], widths[1:]), row[6]]).rstrip() for row in rows
        ]
        quantized = [layer for layer in self.layers if layer.is_quantized]
        count = f"{len(quantized)} of {len(self.layers)} layers quantized"
        lines.append(f"{self.scheme}: {count}, {self.size / 1e6:.2f} MB packed")
        if self.macs:
            shape = "x".join(map(str, self.input_shape[1:])) if self.input_shape else "example"
            lines.append(
                f"{self.macs / 1e6:,.1f} MMAC for one {shape} input, {self.quantized_share:.1%} of them quantized"
            )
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


class _ProductCounter(TorchDispatchMode):
    """Counts the multiply-accumulates of every product, by the innermost module or outermost layer that runs it."""

    def __init__(self) -> None:
        super().__init__()
        self.macs: Counter[nn.Module] = Counter()
        self.running: list[nn.Module] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in flop_registry and self.running:
            owner = next((module for module in self.running if isinstance(module, WEIGHTED)), self.running[-1])
            self.macs[owner] += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result) // 2
        return result

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self.running.append(module)

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    @contextmanager
    def counting(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):  # they take no hooks
                    stack.enter_context(module.register_forward_pre_hook(self._enter))
                    stack.enter_context(module.register_forward_hook(self._leave))
            # Each of these would hide products inside a larger operator.
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            if any(isinstance(module, nn.RNNBase) for module in model.modules()):
                torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False  # type: ignore[assignment]
            with torch.inference_mode(False), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), self:
                yield


def _quantized_macs(layer: Any, use: LayerUse) -> int:
    """From its sizes: its quantizers may have products of their own, and an engine's layer hides its one."""
    if getattr(layer, "transposed", False):
        return sum(map(prod, use.inputs)) * weight_count(layer) // layer.in_channels
    channels = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
    return sum(map(prod, use.outputs)) * weight_count(layer) // channels


def _own_weights(module: nn.Module) -> int:
    """0 unless the module is a layer, or holds a matrix of weights, as an embedding does."""
    if isinstance(module, WEIGHTED):
        return weight_count(module)
    own = [tensor for key, tensor in module.named_parameters(recurse=False) if "weight" in key]
    return sum(tensor.numel() for tensor in own) if any(tensor.squeeze().dim() > 1 for tensor in own) else 0


def _summarize(model: nn.Module, example: Any) -> Summary:
    plan, counter = plan_of(model), _ProductCounter()
    with full_precision(model):
        seen = probe(model, example, counter.counting(model))
    batch_size = seen.arguments.batch_size if seen else 1
    rows, other_products = [], {}
    for name, module in model.named_modules():
        use, weights = seen.uses.get(module) if seen else None, _own_weights(module)
        macs = counter.macs[module] // batch_size if seen and module in counter.macs else None
        if isinstance(module, QuantLayer):
            runs = use is None or bool(use.outputs)
            macs = _quantized_macs(module, use) // batch_size if use and runs else None
            bits = _bits(module.weight_quantizer, runs), _bits(module.input_quantizer, runs)
            rows.append(LayerSummary(name, *bits, weights, macs, _note(module, use)))
        elif weights:
            reason = plan.kept_float.get(name) or obstacle(module) or ("added later" if plan.layers else "")
            rows.append(LayerSummary(name, FLOAT_BITS, FLOAT_BITS, weights, macs, reason))
        elif macs:
            other_products[name] = macs
    others = sum(parameter.numel() for parameter in model.parameters()) - sum(row.weights for row in rows)
    return Summary(plan.scheme.name, rows, others, seen.shape if seen else None, other_products)


def summary(
    model: nn.Module, example: Any = None, *, scheme: str | Scheme | None = None, overrides: Overrides = None
) -> Summary:
    """Per layer: bits, size and operations, or why it stayed float. The model is run once to check this.

    Args:
        example: An input, as for `quantize`. By default one like that which the model was converted with.
        scheme, overrides: For a float model, show what `quantize` would make of it. It stays as it is.
    """
    model = unwrapped(model)
    if scheme is not None or overrides:
        model = quantize(plain_copy(model), scheme or "float", example, overrides=overrides)
    elif has_derived_weights(model):
        model = plain_copy(model)  # in which each weight counts once
    with opened_attentions(model):
        return _summarize(model, example)
