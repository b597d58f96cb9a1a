"""Between a trained model, the tensors of its packed file, and the inference engine."""

from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fastbin.deploy.bit_packing import code_levels, pack_bits, packed_size, unpack_bits
from fastbin.deploy.cpu.entries import add_entries
from fastbin.deploy.frozen import FrozenInput, FrozenOffsets, FrozenWeight, needs_own_code
from fastbin.deploy.layers import install_codes
from fastbin.deploy.unit import fold_units
from fastbin.errors import FastbinError
from fastbin.layers import QuantConv2d, QuantLayer, quantized_layers
from fastbin.layers.derived import has_derived_weights, plain_copy
from fastbin.layers.modules import QuantStdConv2d
from fastbin.layers.offsets import Offsets
from fastbin.models.conversion.convert import kind_of, plan_of
from fastbin.models.conversion.probe import evaluating
from fastbin.models.files.labels import metadata_of
from fastbin.models.files.model_file import ModelFile, describe, skeleton
from fastbin.models.precision import modules_of
from fastbin.ops.backend import widened
from fastbin.ops.rules import HIGH, ZERO
from fastbin.quantizers import InputQuantizer, Quantizer, RunningRange
from fastbin.quantizers.contract import check_values
from fastbin.quantizers.fit import LayerFit
from fastbin.quantizers.passes import stop_tracking_passes
from fastbin.quantizers.ranged import RangedInput
from fastbin.quantizers.spec import check_bits
from fastbin.quantizers.weights import filter_rows

PACKED = "packed"


def is_packed(model: nn.Module) -> bool:
    return kind_of(model) == PACKED


def _key(module: str, tensor: str) -> str:
    return f"{module}.{tensor}" if module else tensor


def _has_codes(layer: nn.Module) -> bool:
    quantizer = layer.weight_quantizer if isinstance(layer, QuantLayer) else None
    return quantizer is not None and not quantizer.has_own_forward


def _weighted_layers(model: nn.Module) -> dict[str, QuantLayer]:
    return {name: layer for name, layer in quantized_layers(model).items() if layer.weight_quantizer is not None}


def _input_quantizers(model: nn.Module) -> dict[str, InputQuantizer]:
    """By the names that they have in a trainable model, and without those that are parts of others."""
    inner = {part for outer in modules_of(model, Quantizer) for child in outer.children() for part in child.modules()}
    return {
        name.removesuffix("input_rule") + "input_quantizer" if name.endswith("input_rule") else name: module
        for name, module in model.named_modules()
        if isinstance(module, InputQuantizer) and module not in inner
    }


def _float_state(model: nn.Module) -> dict[str, Tensor]:
    """All of the state that is neither a quantizer's nor a quantized weight."""
    modules = list(model.named_modules(remove_duplicate=False))
    quantizers = tuple(f"{name}." for name, module in modules if isinstance(module, Quantizer | LayerFit))
    weights = {
        _key(name, tensor) for name, module in modules if _has_codes(module) for tensor in ("weight", "weight_codes")
    }
    return {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key not in weights and not key.startswith(quantizers) and not key.endswith("num_batches_tracked")
    }


def _packed_weight(name: str, layer: QuantLayer) -> dict[str, Tensor]:
    quantizer: Any = layer.weight_quantizer
    if not _has_codes(layer):
        return {"weight": layer.in_own_shape(layer.effective_weight(layer.weight.dtype))}
    weight, bits = layer.quantized_weight(), int(quantizer.bits)
    is_frozen = isinstance(quantizer, FrozenWeight)
    if not is_frozen and layer.fit is None:  # a fit's codes also hold its input's scales
        check_values(name, weight)
    lowest, step = code_levels(bits, weight.zero is not None)
    levels = filter_rows(weight.codes).cpu().short() - lowest
    if not ((levels >= 0) & (levels < step * 2**bits) & (levels % step == 0)).all():
        raise FastbinError(f"The weight codes of {name} do not fit in {bits} bits.")
    floats = {"scale": weight.scale, "zero": weight.zero, "offset": quantizer.offset if is_frozen else weight.offset}
    floats = {f"weight_{part}": tensor for part, tensor in floats.items()}
    if layer.fit is not None:
        floats["bias"] = layer.product_bias
    return {
        "weight_codes": pack_bits((levels // step).to(torch.uint8), bits),
        "weight_bits": torch.tensor(bits),
        **{part: widened(tensor) for part, tensor in floats.items() if tensor is not None},
    }


def _packed_input(quantizer: InputQuantizer) -> dict[str, Tensor]:
    own = quantizer.source if isinstance(quantizer, FrozenInput) else quantizer if needs_own_code(quantizer) else None
    tensors = {} if own is None else {f"state.{key}": tensor for key, tensor in own.state_dict().items()}
    if quantizer.has_own_forward:
        return tensors
    grid = quantizer.grid().clone()
    grid[:, ZERO : HIGH + 1].round_()  # averaging models may have left them an ulp off
    return tensors | {"grid": grid, "bits": quantizer.bits.long()}


def _plain(model: nn.Module) -> nn.Module:
    """A file holds the weights that pruning or a norm makes, and not what they are made from."""
    model = plain_copy(model) if has_derived_weights(model) else model
    for name, layer in _weighted_layers(model).items():
        if not isinstance(layer.weight_quantizer, FrozenWeight) and "weight" not in layer.state_dict():
            raise FastbinError(
                f"The weight of {name} is made by a hook that fastbin does not know, so it cannot be exported. "
                "Use torch.nn.utils.parametrize, or make it a parameter."
            )
    return model


def _check_ready(model: nn.Module) -> None:
    if not all(quantizer.enabled for quantizer in modules_of(model, Quantizer)):
        raise FastbinError("The model's quantizers are off. Export it outside fastbin.full_precision.")
    for name, module in model.named_modules():
        # Any other buffer may be a mask that holds -inf.
        buffers_are_numbers = isinstance(module, _NormBase | Quantizer | RunningRange)
        for key, tensor in chain(module.named_parameters(name, False), module.named_buffers(name, False)):
            is_number = buffers_are_numbers or isinstance(tensor, nn.Parameter)
            if (~tensor.isfinite() if is_number else tensor.isnan()).any():
                raise FastbinError(f"{key} holds values that are not finite, so the model cannot be exported.")
    ranged = {name: module.range for name, module in model.named_modules() if isinstance(module, RangedInput)}
    if missing := [name for name, running in ranged.items() if not running.is_calibrated]:
        which = "The model has" if len(missing) == len(ranged) else f"{missing[0].removesuffix('.input_quantizer')} has"
        raise FastbinError(
            f"{which} seen no data, so an export would have guessed ranges. Train it, or call fastbin.calibrate."
        )


def packed_state(model: nn.Module) -> dict[str, Tensor]:
    """What the model computes with in evaluation, copied to the CPU. docs/deploy.md lists the keys."""
    model = _plain(model)
    _check_ready(model)
    state = _float_state(model)
    device = next(model.parameters(), torch.empty(0)).device
    with evaluating(model), torch.autocast(device.type, enabled=False):
        for name, quantizer in _input_quantizers(model).items():
            state |= {_key(name, part): tensor for part, tensor in _packed_input(quantizer).items()}
        for name, layer in _weighted_layers(model).items():
            state |= {_key(name, part): tensor for part, tensor in _packed_weight(name, layer).items()}
    return {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }


def pack(model: nn.Module, metadata: dict[str, Any]) -> ModelFile:
    """The packed file of a trained model, or of an engine."""
    for name, module in model.named_modules():
        if isinstance(module, Quantizer) and (methods := {"forward", "prepare"} & vars(module).keys()):
            raise FastbinError(
                f"A file cannot hold the `{min(methods)}` that was assigned to {name}. "
                "Define it in a subclass, for fastbin.register_quantizer."
            )
    model = _plain(model)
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


def _install_input(model: nn.Module, name: str, quantizer: InputQuantizer, state: dict[str, Tensor]) -> None:
    if needs_own_code(quantizer):
        own = quantizer.state_dict()
        quantizer.load_state_dict(
            {key: _take(state, f"{name}.state.{key}", t.shape, t.dtype) for key, t in own.items()}
        )
    owner = model.get_submodule(name.rpartition(".")[0])
    is_layers = isinstance(owner, QuantLayer) and owner.input_quantizer is quantizer
    if quantizer.has_own_forward:
        if is_layers:
            owner.input_quantizer, owner.input_rule = None, quantizer  # type: ignore[assignment]
        return
    rows, columns = (own_grid := quantizer.grid()).shape
    if is_layers and _has_codes(owner) and len(state.get(f"{name}.grid", ())) > 1:  # a fit has a scale per channel
        rows = owner.latent_weight().shape[1] * getattr(owner, "groups", 1)  # type: ignore[operator]
    grid = _take(state, f"{name}.grid", (rows, columns), own_grid.dtype)
    model.set_submodule(name, FrozenInput(quantizer, _take_bits(state, f"{name}.bits"), grid))


def _install_weight(name: str, layer: QuantLayer, state: dict[str, Tensor]) -> None:
    assert layer.weight_quantizer is not None
    if not _has_codes(layer):  # its weights already are the quantized ones
        layer.weight_quantizer = None
        if isinstance(layer, QuantStdConv2d):
            layer.__class__ = QuantConv2d  # type: ignore[assignment]
        return
    outputs, inputs, height, width = (latent := layer.latent_weight()).shape
    prefix, dtype = _key(name, "weight_"), latent.dtype
    bits = _take_bits(state, prefix + "bits")
    packed = _take(state, prefix + "codes", (packed_size(latent.numel(), int(bits)),), torch.uint8)
    scale = _take(state, prefix + "scale", (outputs,), dtype)
    zero = _take(state, prefix + "zero", (1,), dtype) if prefix + "zero" in state else None
    offset = _take(state, prefix + "offset", (outputs,), dtype) if prefix + "offset" in state else None
    lowest, step = code_levels(int(bits), zero is not None)
    codes = (unpack_bits(packed, int(bits), latent.numel()).short() * step + lowest).to(torch.int8)
    codes = codes.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
    frozen = FrozenWeight(layer.weight_quantizer, bits, scale, zero, offset)
    install_codes(layer, codes, frozen)
    of_inputs = None if layer.input_quantizer is None else layer.input_quantizer.offset()
    if offset is not None or of_inputs is not None:
        offsets = Offsets.of(frozen.dequantize(codes), offset, of_inputs)
        layer.fixed_offsets = offsets and FrozenOffsets(offsets)


def _refuse_other_state(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for key, own in module.state_dict(prefix=prefix).items():
        if key in state and not (state[key].shape == own.shape and state[key].to(own).equal(own)):
            raise FastbinError(
                f"An engine cannot take another {key}: its constants were worked out from the state that it has. "
                "Use fastbin.load on the other model's file."
            )


@torch.no_grad()
def _install(model: nn.Module, state: dict[str, Tensor], metadata: dict[str, Any]) -> nn.Module:
    wide = any(tensor.dtype == torch.float64 for tensor in state.values())
    model.to("cpu", torch.float64 if wide else torch.float32).eval()
    state = dict(state)
    for name, layer in quantized_layers(model).items():
        layer.set_fit(None)  # the state holds its results, among them perhaps a bias
        if layer.bias is None and _key(name, "bias") in state:
            layer.bias = nn.Parameter(layer.weight.new_empty(len(layer.weight)))
    for key, own in _float_state(model).items():
        own.copy_(_take(state, key, own.shape, own.dtype))
    for name, quantizer in _input_quantizers(model).items():
        _install_input(model, name, quantizer, state)
    for name, layer in _weighted_layers(model).items():
        _install_weight(name, layer, state)
    if state:
        raise FastbinError(f"The file does not fit the model, which has no {min(state)}.")
    fold_units(model)
    for module in model.modules():
        stop_tracking_passes(module)
        module.register_load_state_dict_pre_hook(_refuse_other_state)
    model.fastbin_kind, model.metadata = PACKED, metadata  # type: ignore[assignment]
    return add_entries(model.eval().requires_grad_(False))


def unpack(file: ModelFile, into: nn.Module | None = None) -> nn.Module:
    """The inference engine of a packed file. `into` is copied, and stays as it is."""
    if into is not None and is_packed(into):
        raise FastbinError("`into` must be a float or trainable model, not one that was loaded from a packed file.")
    return _install(skeleton(file, None if into is None else plain_copy(into)), file.state, file.metadata)


def freeze(model: nn.Module) -> nn.Module:
    """The engine that the model's packed file would load as, on the CPU. The model is left as it is."""
    if is_packed(model):
        return plain_copy(model).cpu()
    model = plain_copy(model)
    return _install(model, packed_state(model), metadata_of(model))
