"""What a training loop owes a quantized model, beyond forward and backward."""

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers import quantized_layers
from fastbin.layers.derived import refresh_derived
from fastbin.models.precision import modules_of
from fastbin.quantizers import InputQuantizer, Quantizer, RunningRange, Sign


@torch.no_grad()
def start_epoch(model: nn.Module, epoch: float, epochs: float) -> None:
    """Move every schedule to this epoch of `epochs`, counted from 0: surrogates' progress, RBNN's rotation."""
    if epochs <= 0 or not 0 <= epoch <= epochs:
        raise FastbinError(f"There is no epoch {epoch} in a run of {epochs}.")
    for sign in modules_of(model, Sign):
        sign.progress.fill_(epoch / epochs)
    for running in modules_of(model, RunningRange):
        running.end_finished_trial()
    for quantizer in modules_of(model, InputQuantizer):
        quantizer.start_epoch(epoch, epochs)
    refresh_derived(model)
    for layer in quantized_layers(model).values():
        if layer.weight_quantizer is not None:
            layer.weight_quantizer.start_epoch(layer.latent_weight(), epoch, epochs)


@torch.no_grad()
def after_step(model: nn.Module) -> None:
    """Keep the latent weights within their bounds (BNN, XNOR). Call it after the optimizer's step."""
    for layer in quantized_layers(model).values():
        # Pruning keeps the latent weights as `weight_orig`. Those under a norm have no bounds of their own.
        weight = layer._parameters.get("weight_orig" if "weight_mask" in layer._buffers else "weight")
        if layer.weight_quantizer is None or weight is None or not weight.requires_grad:
            continue
        if getattr(layer, "transposed", False) and weight is layer.weight:  # its filters are no view of it
            layer.weight_quantizer.after_step(filters := layer.latent_weight().clone())
            weight.copy_(layer.in_own_shape(filters))
        else:
            layer.weight_quantizer.after_step(weight.view(*weight.shape, *[1] * (4 - weight.dim())))


def regularization(model: nn.Module) -> Tensor | None:
    """What the quantizers add to the loss (PACT), or None."""
    penalties = [quantizer.penalty() for quantizer in modules_of(model, InputQuantizer)]
    terms = [penalty for penalty in penalties if penalty is not None]
    return torch.stack(terms).sum() if terms else None


def no_decay(model: nn.Module) -> set[str]:
    """The names of the parameters to keep out of weight decay: learned steps, clipping levels and gates."""
    exempt = {
        id(getattr(quantizer, name)) for quantizer in modules_of(model, Quantizer) for name in quantizer.undecayed
    }
    return {
        name
        for name, parameter in model.named_parameters()
        if id(parameter) in exempt or name.rpartition(".")[2].rstrip("123") == "gate"
    }
