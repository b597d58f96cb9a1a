"""Between a trained model, the tensors of its packed file, and the inference engine."""

import copy
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.deploy.bit_packing import code_levels, pack_bits, packed_size, unpack_bits
from fastbin.deploy.frozen import FrozenInput, FrozenWeight
from fastbin.deploy.layers import install_codes
from fastbin.deploy.unit import fold_units
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.models.conversion.convert import kind_of, plan_of
from fastbin.models.conversion.probe import evaluating
from fastbin.models.files.model_file import ModelFile, describe, skeleton
from fastbin.models.precision import modules_of
from fastbin.ops.backend import widened
from fastbin.quantizers import InputQuantizer, Quantizer, RunningRange
from fastbin.quantizers.base import filter_rows
from fastbin.quantizers.spec import check_bits

PACKED = "packed"


def is_packed(model: nn.Module) -> bool:
    return kind_of(model) == PACKED


def _key(module: str, tensor: str) -> str:
    return f"{module}.{tensor}" if module else tensor


def _weighted_layers(model: nn.Module) -> dict[str, QuantLayer]:
    return {name: layer for name, layer in quantized_layers(model).items() if layer.weight_quantizer is not None}


def _input_quantizers(model: nn.Module) -> dict[str, InputQuantizer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, InputQuantizer)}


def _float_state(model: nn.Module) -> dict[str, Tensor]:
    """All of the state that is neither a quantizer's nor a quantized weight."""
    modules = list(model.named_modules(remove_duplicate=False))
    quantizers = tuple(f"{name}." for name, module in modules if isinstance(module, Quantizer))
    weights = {
        _key(name, tensor)
        for name, module in modules
        if isinstance(module, QuantLayer) and module.weight_quantizer is not None
        for tensor in ("weight", "weight_codes")
    }
    return {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key not in weights and not key.startswith(quantizers) and not key.endswith("num_batches_tracked")
    }


def _packed_weight(name: str, layer: QuantLayer) -> dict[str, Tensor]:
    assert layer.weight_quantizer is not None
    _, codes, scale, zero = layer.quantized_weight()
    bits = int(layer.weight_quantizer.bits)
    lowest, step = code_levels(bits, zero is not None)
    offsets = filter_rows(codes).cpu().short() - lowest
    if not ((offsets >= 0) & (offsets < step * 2**bits) & (offsets % step == 0)).all():
        raise FastbinError(f"The weight codes of {name} do not fit in {bits} bits.")
    tensors = {
        "codes": pack_bits((offsets // step).to(torch.uint8), bits),
        "bits": layer.weight_quantizer.bits,
        "scale": widened(scale),
    }
    return tensors if zero is None else tensors | {"zero": widened(zero)}


def _check_ready(model: nn.Module) -> None:
    if not all(quantizer.enabled for quantizer in modules_of(model, Quantizer)):
        raise FastbinError("The model's quantizers are off. Export it outside fastbin.full_precision.")
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise FastbinError(f"{name} holds values that are not finite, so the model cannot be exported.")
    inputs = nn.ModuleList(_input_quantizers(model).values())
    if not all(running.is_calibrated for running in modules_of(inputs, RunningRange)):
        warnings.warn(
            "A quantized model is exported with guessed ranges. Train it, or call fastbin.calibrate.",
            stacklevel=1,
        )


def packed_state(model: nn.Module) -> dict[str, Tensor]:
    """What the model computes with in evaluation, copied to the CPU."""
    _check_ready(model)
    state = _float_state(model)
    device = next(model.parameters(), torch.empty(0)).device
    with evaluating(model), torch.autocast(device.type, enabled=False):
        for name, quantizer in _input_quantizers(model).items():
            state |= {f"{name}.grid": quantizer.grid(), f"{name}.bits": quantizer.bits}
        for name, layer in _weighted_layers(model).items():
            state |= {_key(name, f"weight_{part}"): t for part, t in _packed_weight(name, layer).items()}
    return {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }


def pack(model: nn.Module, metadata: dict[str, Any]) -> ModelFile:
    """The packed file of a trained model, or of an engine."""
    state = packed_state(model)
    if is_packed(model):
        return ModelFile(getattr(model, "fastbin_architecture", None), plan_of(model), state, metadata, {}, PACKED)
    return replace(describe(model, metadata), state=state, kind=PACKED)


def _take(state: dict[str, Tensor], key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if key not in state:
        raise FastbinError(f"The file does not fit the model: it has no {key}.")
    tensor = state.pop(key)
    if tensor.shape != shape or (tensor.dtype != dtype and not dtype.is_floating_point):
        raise FastbinError(
            f"The file does not fit the model: {key} is {tensor.dtype} {tuple(tensor.shape)}, "
            f"not {dtype} {tuple(shape)}."
        )
    return tensor.to(dtype)


def _take_bits(state: dict[str, Tensor], key: str) -> Tensor:
    return torch.tensor(check_bits(int(_take(state, key, (), torch.int64))))


def _install_weight(name: str, layer: QuantLayer, state: dict[str, Tensor]) -> None:
    assert layer.weight_quantizer is not None
    outputs, inputs, height, width = (latent := layer.latent_weight()).shape
    prefix, dtype = _key(name, "weight_"), latent.dtype
    bits = _take_bits(state, prefix + "bits")
    packed = _take(state, prefix + "codes", (packed_size(latent.numel(), int(bits)),), torch.uint8)
    zero = _take(state, prefix + "zero", (1,), dtype) if prefix + "zero" in state else None
    scale = _take(state, prefix + "scale", (outputs,), dtype)
    lowest, step = code_levels(int(bits), zero is not None)
    codes = (unpack_bits(packed, int(bits), latent.numel()).short() * step + lowest).to(torch.int8)
    codes = codes.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
    install_codes(layer, codes, FrozenWeight(layer.weight_quantizer, bits, scale, zero))


@torch.no_grad()
def _install(model: nn.Module, state: dict[str, Tensor], metadata: dict[str, Any]) -> nn.Module:
    wide = any(tensor.dtype == torch.float64 for tensor in state.values())
    model.to("cpu", torch.float64 if wide else torch.float32).eval()
    state = dict(state)
    for key, own in _float_state(model).items():
        own.copy_(_take(state, key, own.shape, own.dtype))
    for name, quantizer in _input_quantizers(model).items():
        grid = _take(state, f"{name}.grid", (own := quantizer.grid()).shape, own.dtype)
        model.set_submodule(name, FrozenInput(quantizer, _take_bits(state, f"{name}.bits"), grid))
    for name, layer in _weighted_layers(model).items():
        _install_weight(name, layer, state)
    if state:
        raise FastbinError(f"The file does not fit the model, which has no {min(state)}.")
    fold_units(model)
    model.fastbin_kind, model.metadata = PACKED, metadata  # type: ignore[assignment]
    return model.eval().requires_grad_(False)


def unpack(file: ModelFile, into: nn.Module | None = None) -> nn.Module:
    """The inference engine of a packed file. `into` is copied, and stays as it is."""
    if into is not None and is_packed(into):
        raise FastbinError("`into` must be a float or trainable model, not one that was loaded from a packed file.")
    return _install(skeleton(file, copy.deepcopy(into)), file.state, file.metadata)


def freeze(model: nn.Module) -> nn.Module:
    """The engine that the model's packed file would load as, on the CPU. The model is left as it is."""
    if is_packed(model):
        return copy.deepcopy(model).cpu()
    return _install(copy.deepcopy(model), packed_state(model), getattr(model, "metadata", {}))
