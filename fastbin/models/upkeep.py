"""What a training loop owes a quantized model, beyond forward and backward."""

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers import quantized_layers
from fastbin.models.precision import modules_of
from fastbin.quantizers import InputQuantizer, Quantizer


@torch.no_grad()
def start_epoch(model: nn.Module, epoch: float, epochs: float) -> None:
    """Sharpen the surrogate gradients (IR-Net, RBNN) and rotate RBNN's weights. Epochs count from 0."""
    if epochs <= 0 or not 0 <= epoch <= epochs:
        raise FastbinError(f"There is no epoch {epoch} in a run of {epochs}.")
    for quantizer in modules_of(model, InputQuantizer):
        quantizer.start_epoch(epoch, epochs)
    for layer in quantized_layers(model).values():
        if layer.weight_quantizer is not None:
            layer.weight_quantizer.start_epoch(layer.latent_weight(), epoch, epochs)


@torch.no_grad()
def after_step(model: nn.Module) -> None:
    """Keep the latent weights within their bounds (BNN, XNOR). Call it after the optimizer's step."""
    for layer in quantized_layers(model).values():
        if layer.weight_quantizer is not None and layer.weight.requires_grad:
            layer.weight_quantizer.after_step(layer.weight if layer.weight.dim() == 4 else layer.latent_weight())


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
