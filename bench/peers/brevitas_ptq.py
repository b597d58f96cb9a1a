"""Brevitas's post-training flow, through the functions of its own ImageNet example."""

from typing import Literal

import torch
from torch import Tensor, nn

Rounding = Literal["qronos", "gptq", "gpfq"]


def quantized(
    model: nn.Module, batches: list[Tensor], weight_bits: int, input_bits: int, rounding: Rounding
) -> nn.Module:
    """Equalised, with MSE weight scales per filter, asymmetric inputs, error feedback and bias correction.

    As in fastbin, only the layers' inputs and weights are quantized. The first and the last layer keep 8 bits.
    """
    from brevitas.graph.quantize import preprocess_for_quantize
    from brevitas_examples.imagenet_classification.ptq import ptq_common as flow

    loader = [(images, None) for images in batches]
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        model = preprocess_for_quantize(model, equalize_iters=20, equalize_merge_bias=True, merge_bn=True)
    flow.apply_act_equalization(model, loader, layerwise=True)
    model = flow.quantize_model(
        model,
        backend="layerwise",
        weight_bit_width=weight_bits,
        act_bit_width=input_bits,
        bias_bit_width=None,
        weight_quant_granularity="per_channel",
        weight_param_method="mse",
        act_quant_percentile=99.999 if input_bits > 6 else 99.9,
        act_quant_type="asym",
        scale_factor_type="float_scale",
        quant_format="int",
    ).eval()
    with torch.no_grad():
        model(batches[0])  # its scales start from a first pass
    flow.calibrate(loader, model)
    {"qronos": flow.apply_qronos, "gptq": flow.apply_gptq, "gpfq": flow.apply_gpfq}[rounding](
        model=model, calib_loader=loader, act_order=True
    )
    flow.apply_bias_correction(loader, model)
    return model
