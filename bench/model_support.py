"""Convert one small model of every timm family, check it, and write the table of bench/model_support.md.

    python -m bench.model_support

Families that already have rows in the output file are skipped, so a run that was cut short goes on.
"""

import copy
import re
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import tyro
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import fastbin
from bench.rows import RESULTS, ROOT, Row, append_row, latest, read_rows
from fastbin.layers import quantized_layers, tap_inputs

SCHEMES = ("irnet", "w4a4")
_SMALL_WORDS = (
    "zepto|atto|femto|pico",
    "nano|xx|micro",
    "tiny|xs|_ti?\\d*(_|$)|[bmns]0",
    "small|_s\\d*(_|$)",
    "base",
)
_CANDIDATES = 3
_LARGE = 20_000_000
_CUTS: tuple[dict[str, Any], ...] = ({"depth": 2}, {"mlp_ratio": 1 / 32}, {"channel_multiplier": 0.25})
_SMALL_SIDES = (64, 128)
_USUAL_REASONS = ("first layer", "classifier", "downsampling")
_METHOD = """\
A family is a module of `timm.models`; three are fastbin's own. A small member of each is converted, with
random weights, and run on two crops of photographs. The checks: a finite gradient reaches every quantized
weight, every binary layer sees both codes, `summary` lists the layers that really run quantized, the logits
depend on the input, and (under irnet) a saved file gives the same logits. Nothing is trained here.

A cell gives the quantized layers, and their share of all multiply-accumulates at that image size.
The last column counts float layers beyond the first, the classifier and the downsampling ones.
[models.md](../docs/models.md) has the rules."""


@dataclass(frozen=True)
class Config:
    families: tuple[str, ...] = ()
    """Modules of timm.models to run again, whether they have rows or not. By default, all that have none."""
    output: Path = RESULTS / "model_support.jsonl"
    page: Path = ROOT / "bench" / "model_support.md"


def photo_crops(count: int, side: int) -> Tensor:
    """Normalised squares from scikit-learn's two photographs, by turns."""
    photos = [torch.tensor(photo).permute(2, 0, 1) / 64 - 2 for photo in load_sample_images().images]
    corners = torch.randint(200, (count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = [photos[n % 2][:, top : top + 224, left : left + 224] for n, (top, left) in enumerate(corners)]
    return nn.functional.interpolate(torch.stack(crops), side, mode="area")


def _size_hint(name: str) -> tuple[int, list[int]]:
    rank = next((n for n, words in enumerate(_SMALL_WORDS) if re.search(words, name)), len(_SMALL_WORDS))
    return rank, [int(number) for number in re.findall(r"\d+", name)]


def _parameters(name: str, **arguments: Any) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in timm.create_model(name, **arguments).parameters())


def smallest_member(family: str) -> tuple[str, dict[str, Any]]:
    """Of the members whose names sound smallest, the one with the fewest parameters, cut down if large."""
    names = [name for name in timm.list_models(module=family) if not re.search("^test_|_enc$", name)]
    size, name = min((_parameters(name), name) for name in sorted(names, key=_size_hint)[:_CANDIDATES])
    for arguments in _CUTS if size > _LARGE else ():
        with suppress(TypeError, AssertionError):  # the model has no such argument
            if _parameters(name, **arguments) < size / 2:
                return name, arguments
    return name, {}


def small_model(name: str, arguments: dict[str, Any]) -> tuple[nn.Module, Tensor]:
    """The float model, and two images of the smallest size that it takes."""
    config: Any = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    for side in (*_SMALL_SIDES, config.input_size[-1]):
        sized: dict[str, Any] = {"img_size": side} if config.fixed_input_size and side in _SMALL_SIDES else {}
        try:
            model, images = (
                fastbin.create_model(name, num_classes=10, **sized, **arguments),
                photo_crops(2, side),
            )
            with torch.no_grad():
                model.eval()(images)
        except Exception:
            if side not in _SMALL_SIDES:
                raise
        else:
            break
    open_closed_gains(model)
    return model, images


@torch.no_grad()
def open_closed_gains(model: nn.Module) -> None:
    """Gains that start at or near 0 would hide whole branches from the checks."""
    for name, parameter in model.named_parameters():
        if parameter.abs().amax() < 1e-3 and not name.endswith("bias"):
            parameter.normal_(std=0.3 if parameter.squeeze().dim() < 2 else 0.02)


def training_faults(model: nn.Module, images: Tensor) -> list[str]:
    """Run one pass forward and backward in training mode, and list what is wrong."""
    layers = quantized_layers(model)
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.momentum = 1.0  # this one pass must leave statistics that evaluation can use
    model.train().zero_grad()
    with tap_inputs(layers.values()) as inputs:
        outputs = torch.utils._pytree.tree_leaves(model(images))
    torch.autograd.backward([(output * torch.randn_like(output)).mean() for output in outputs if output.requires_grad])
    listed = {row.name for row in fastbin.summary(model, images[:1]).layers if row.is_quantized}
    faults = []
    for (name, layer), seen in zip(layers.items(), inputs, strict=True):
        if bool(seen) != (name in listed):
            faults.append(f"the summary is wrong about {name}")
        elif layer.weight.grad is None or not layer.weight.grad.isfinite().all():
            faults.append(f"no finite gradient reaches {name}")
        elif layer.input_quantizer is not None and layer.input_quantizer.bits == 1:
            with torch.no_grad():
                codes = copy.deepcopy(layer.input_quantizer).eval()(seen[0])
            if codes.amin() == codes.amax() and seen[0].std() > 1e-3:  # or the input itself is constant
                faults.append(f"{name} sees one code")
    return faults


@torch.no_grad()
def evaluation_faults(model: nn.Module, images: Tensor, path: Path | None) -> list[str]:
    """With a path, the model is also saved there and loaded again."""
    logits = model.eval()(images)
    faults = [] if logits.isfinite().all() else ["the logits are not finite"]
    if logits[0].equal(logits[1]):
        faults.append("the logits do not depend on the input")
    if path is not None:
        with warnings.catch_warnings(action="error", category=UserWarning):
            fastbin.save(model, path)
        if not fastbin.load(path)(images).equal(logits):
            faults.append("the saved model gives other logits")
    return faults


def examine(model: nn.Module, scheme: str, images: Tensor, path: Path | None) -> Row:
    try:
        fastbin.quantize(model, scheme, images[:1])
    except fastbin.FastbinError as error:
        return {"refused": str(error)}
    faults = training_faults(model, images) + evaluation_faults(model, images, path)
    report = fastbin.summary(model, images[:1])
    layers = report.layers
    quantized = [layer for layer in layers if layer.is_quantized]
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return {
        "layers": len(layers),
        "quantized": len(quantized),
        "mac_share": round(report.quantized_share, 3),
        "kept_float": Counter(layer.note for layer in layers if not layer.is_quantized),
        "gradient_norm": f"{nn.utils.get_total_norm(gradients):.2g}",
        "faults": faults,
    }


def family_row(family: str, folder: Path) -> Row:
    torch.manual_seed(0)
    name, arguments = smallest_member(family)
    model, images = small_model(name, arguments)
    row: Row = {"family": family, "model": name, "arguments": arguments, "image_size": images.shape[-1]}
    for scheme in SCHEMES:
        path = folder / "model.safetensors" if scheme == SCHEMES[0] else None
        try:
            row[scheme] = examine(copy.deepcopy(model), scheme, images, path)
        except Exception as error:  # a crash is a result too
            row[scheme] = {"faults": [f"{type(error).__name__}: {error}".splitlines()[0]]}
    return row


def _cell(result: Row) -> str:
    if "refused" in result:
        return f"refused: {result['refused']}"
    if faults := result["faults"]:
        return f"fails: {faults[0]}" + (f" (and {len(faults) - 1} more)" if faults[1:] else "")
    return f"{result['quantized']} of {result['layers']}, {result['mac_share']:.0%}"


def page(rows: list[Row]) -> str:
    rows = sorted(latest(rows, "family"), key=lambda row: row["family"])
    passed = sum(all(row[scheme].get("faults") == [] for scheme in SCHEMES) for row in rows)
    lines = [
        "# Supported models",
        "",
        f"{passed} of the {len(rows)} model families below pass every check under {' and '.join(SCHEMES)}.",
        f"`python -m bench.model_support` wrote this page, with timm {rows[-1]['versions']['timm']} on a CPU.",
        "",
        _METHOD,
        "",
        f"| Family | Model | Pixels | {' | '.join(SCHEMES)} | Also float |",
        "|---" * (4 + len(SCHEMES)) + "|",
    ]
    for row in rows:
        reasons = row[SCHEMES[-1]].get("kept_float", {})
        others = "; ".join(f"{count}: {why}" for why, count in reasons.items() if why not in _USUAL_REASONS)
        cuts = "".join(f", {name}={value}" for name, value in row.get("arguments", {}).items())
        cells = [row["family"], f"`{row['model']}`{cuts}", str(row["image_size"])]
        cells += [*(_cell(row[scheme]) for scheme in SCHEMES), others]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def main(config: Config) -> None:
    done = {row["family"] for row in read_rows(config.output)}
    with tempfile.TemporaryDirectory() as folder:
        for family in config.families or [name for name in timm.list_modules() if name not in done]:
            row = append_row(config.output, family_row(family, Path(folder)))
            print(family, row["model"], *(_cell(row[scheme]) for scheme in SCHEMES), sep=" | ", flush=True)
    config.page.write_text(page(read_rows(config.output)), encoding="utf-8")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
