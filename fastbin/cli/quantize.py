"""`fastbin quantize`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from tyro.conf import Positional

import fastbin
from fastbin.calibration import Sensitivity, allocate_bits, sensitivity
from fastbin.calibration.comparison import Comparison
from fastbin.calibration.samples import MOST_SAMPLES
from fastbin.cli.opening import choose_device, open_trained, preprocessing_of
from fastbin.data import Augmentation, Dataset, Preprocessing, eval_batches, open_dataset, train_batches
from fastbin.data.class_names import match_classes
from fastbin.data.held_out import NothingUnseenError
from fastbin.deploy.files import ONNX_SUFFIX, check_target
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.layers.derived import safe_copy
from fastbin.models import open_model
from fastbin.models.conversion.convert import check_trainable, kind_of, plan_of, with_overrides
from fastbin.models.files.labels import metadata_of
from fastbin.schemes import Scheme

_BATCH = 16
_HELD_OUT = 0.15
_MOST_COMPARED = 1000
_BYTES_FOR_A_BIAS = 160  # its entry in the file's header
_MARGIN = 0.005  # of --size, given up before fitting a second time
_SIZED = replace(fastbin.get_scheme("w8a8"), name="mixed")


def quantize(
    model: Positional[str],
    data: str,
    output: Path,
    scheme: str | None = None,
    size: float | None = None,
    overrides: tuple[str, ...] = (),
    images: int = MOST_SAMPLES,
    image_size: int | None = None,
    plot: Path | None = None,
    qdq: bool = False,
    device: str | None = None,
) -> None:
    """Quantize a trained model without training or labels, export it, and compare it with the float model.

    Example: fastbin quantize resnet18.a1_in1k --data photos --scheme w4a4 --output small.safetensors

    Args:
        model: A pretrained timm name, a run folder, a saved file, or a Hugging Face Hub name.
        data: A folder of images like those that the model will see. A few hundred are enough.
        output: A .safetensors file, with weights at their true width, or an .onnx file.
        scheme: Such as w4a4. None is w8a8, or a quantized model's own.
        size: The most megabytes that the packed file may take. Each layer, the first and the last included, gets
            the weight bits that serve that best. Inputs keep the scheme's bits.
        overrides: Other schemes for some layers, as in 'layer1.*=w8a8', 'first=w8a8' or 'last=float'.
        images: Fit on at most this many.
        image_size: Side of the input in pixels. None is the model's own.
        plot: Draw each layer's sensitivity to this picture.
        qdq: For ONNX, as in `fastbin export`.
        device: Where to fit, such as cpu or cuda:1. None is a GPU if there is one.
    """
    output = output.expanduser()
    _check_arguments(output, size, images, plot, qdq)
    network = _converted(model, scheme, overrides, is_sized=size is not None)
    place = choose_device(device, network)
    try:
        dataset = _open_data(data, images, {model: metadata_of(network)})
    except NothingUnseenError:  # agreement needs no images that training has not seen, but top-1 does
        dataset = replace(_open_data(data, images, {}), classes=(), split_metadata={})
    preprocessing = dataset.preprocessing(preprocessing_of(network, image_size).size, network)
    metadata = {"preprocessing": preprocessing.to_json()} | dataset.split_metadata
    split = dataset.train
    batch_size = min(_BATCH, len(split))
    loader = train_batches(split, preprocessing, Augmentation(), batch_size=batch_size, device=place)

    def batches() -> Iterator[Tensor]:
        return (loader.prepare(batch)["images"] for batch in loader.epoch(0))

    try:
        with torch.no_grad(), fastbin.full_precision(network):
            network.to(place)(torch.zeros(1, 3, preprocessing.size, preprocessing.size, device=place))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise FastbinError(f"{model} does not run at {preprocessing.size} px: {error}") from None
    layers = {} if size is None and plot is None else sensitivity(network, batches())
    if size is None:
        fastbin.calibrate(network, batches())
    else:
        _fit_to_size(network, layers, size, batches, metadata)
    if plot is not None:
        _draw(network, layers, plot)
    fastbin.export(network, output, metadata, qdq=qdq)
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.2f} MB), fitted on {len(split):,} images.")
    print(_comparison(network, fastbin.load(output), dataset, preprocessing, place))


def _check_arguments(output: Path, size: float | None, images: int, plot: Path | None, qdq: bool) -> None:
    """Before the work, so that a typo costs no time."""
    check_target(output, qdq)
    if images < 1:
        raise FastbinError(f"--images must be at least 1, not {images}.")
    if size is not None and not 0 < size < math.inf:
        raise FastbinError(f"--size is a positive number of megabytes, not {size}.")
    if size is not None and output.suffix.lower() == ONNX_SUFFIX:
        raise FastbinError("ONNX keeps a byte for each weight, whatever its bits. --size needs a .safetensors file.")
    if plot is not None:
        from fastbin.figures.canvas import check_picture_path

        check_picture_path(plot)


def _converted(source: str, name: str | None, overrides: tuple[str, ...], is_sized: bool) -> nn.Module:
    network = open_trained(source)
    if kind_of(network) == "onnx":
        raise FastbinError("An ONNX file cannot be quantized again. Give the run or the model that it came from.")
    check_trainable(network)
    is_quantized = bool(plan_of(network).layers)
    if is_quantized and not (name or overrides or is_sized):
        return network
    scheme: Scheme = fastbin.get_scheme(name or (plan_of(network).scheme if is_quantized else "w8a8"))
    if scheme != plan_of(network).scheme and any(
        spec and spec.bits == 1 for spec in (scheme.weight, scheme.activation)
    ):
        raise FastbinError(f"{scheme.name} has 1-bit layers, which need training: use fastbin.recipes.qat.")
    if is_sized:
        scheme = with_overrides(scheme, {"first": _SIZED, "last": _SIZED} if network.num_classes else {"first": _SIZED})
    scheme = with_overrides(scheme, overrides)
    return open_model(source, scheme).eval() if is_quantized else fastbin.quantize(network, scheme)


def _open_data(folder: str, limit: int, earlier: dict[str, Any]) -> Dataset:
    """With a `val` split, for the comparison, that neither the fit nor earlier training has seen."""
    opened = partial(open_dataset, folder, limit=limit, val_limit=_MOST_COMPARED, need_labels=False, earlier=earlier)
    dataset = opened(default_held_out=_HELD_OUT)
    return dataset if dataset.val else opened(held_out=_HELD_OUT)


def _packed_size(network: nn.Module, metadata: dict[str, Any]) -> int:
    with TemporaryDirectory() as folder:
        fastbin.export(network, path := Path(folder) / "trial.safetensors", metadata)
        return path.stat().st_size


def _fit_to_size(
    network: nn.Module,
    layers: dict[str, Sensitivity],
    megabytes: float,
    batches: Callable[[], Iterator[Tensor]],
    metadata: dict[str, Any],
) -> None:
    """Choose the weight bits of the layers that the user's overrides do not name, and calibrate."""
    free = {name: each for name, each in layers.items() if plan_of(network).override_of(name) in (None, _SIZED)}
    limit, fewest = megabytes * 1e6, sum(each.size(2) for each in free.values())
    size = _packed_size(fastbin.calibrate(safe_copy(network), [next(batches())], method="minmax"), metadata)
    size += sum(map(_added_by_fit, quantized_layers(network).values()))
    while True:  # again if the fit has added more than that
        widths = _weight_bits(network, layers)
        rest = size - sum(each.size(widths[name]) for name, each in free.items())
        if rest + fewest > limit:
            raise FastbinError(f"Even at 2 bits this model needs --size {math.ceil((rest + fewest) / 1e4) / 100}.")
        chosen = allocate_bits(free, limit - rest)
        for name, bits in chosen.items():
            fastbin.set_bits(network.get_submodule(name), weight=bits)
        if (size := _packed_size(fastbin.calibrate(network, batches()), metadata)) <= limit:
            break
        size += round(limit * _MARGIN)
    counts = [f"{count} at {bits}" for bits in range(2, 9) if (count := list(chosen.values()).count(bits))]
    print(f"Layers by weight bits: {', '.join(counts)}. `fastbin summary` lists them.")


def _added_by_fit(layer: QuantLayer) -> int:
    """About how many bytes: a bias, and below 8 bits a scale for each input channel."""
    filters, inputs = layer.latent_weight().shape[:2]
    size = _BYTES_FOR_A_BIAS + 4 * filters if layer.bias is None else 0
    if layer.input_quantizer is not None and int(layer.input_quantizer.bits) < 8:
        size += inputs * getattr(layer, "groups", 1) * layer.input_quantizer.grid()[0].nbytes
    return size


def _weight_bits(network: Any, layers: dict[str, Sensitivity]) -> dict[str, int]:
    return {name: int(network.get_submodule(name).weight_quantizer.bits) for name in layers}


def _draw(network: nn.Module, layers: dict[str, Sensitivity], path: Path) -> None:
    from fastbin.figures.canvas import save_figure  # matplotlib is slow to import
    from fastbin.figures.sensitivity import sensitivity_figure

    save_figure(sensitivity_figure(layers, _weight_bits(network, layers)), path.expanduser())


@torch.no_grad()
def _comparison(
    network: nn.Module, written: nn.Module, dataset: Dataset, preprocessing: Preprocessing, device: torch.device
) -> str:
    """Of the file that was written, which runs on the CPU, with the float model."""
    assert dataset.val is not None
    loader = eval_batches(dataset.val, preprocessing, batch_size=_BATCH)
    results = []
    for batch in map(loader.prepare, loader.epoch(0)):
        with fastbin.full_precision(network):
            expected = network(batch["images"].to(device)).cpu()
        results.append((written(batch["images"]).flatten(1), expected.flatten(1), batch["labels"]))
    logits, float_logits, labels = (torch.cat(column) for column in zip(*results, strict=True))
    known = metadata_of(network).get("classes")
    rows = match_classes(dataset.classes, known) if known and dataset.classes else None
    found = Comparison.of(logits, float_logits, None if rows is None else torch.tensor(rows)[labels])
    start = f"On {found.images:,} other images: "
    if getattr(network, "num_classes", None) == 0:
        return f"{start}the features differ from the float model's by {found.logit_error:.1f}%."
    text = f"{start}agreement with the float model {found.agreement:.1f}%, logit error {found.logit_error:.1f}%"
    if found.top1 is not None:
        return f"{text}, top-1 {found.top1:.1f}% (float {found.float_top1:.1f}%)."
    return f"{text}. No top-1: the subfolders are not the model's classes." if dataset.classes else f"{text}."
