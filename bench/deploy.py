"""File sizes, and inference latency beside the float model: python -m bench.deploy

On a GPU the packed engine meets the compiled bf16 model, each as a CUDA graph. On a CPU both run in
ONNX Runtime, with a large batch in slices, as `fastbin.load` runs it, and whole; the float model is credited with the
faster way. The weights are random, which changes neither sizes nor times.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import tyro
from torch import Tensor, nn

import fastbin
from bench.rows import RESULTS, Row, append_row
from bench.timing import time_call
from fastbin.deploy import Replay

Runner = Callable[[Tensor], Tensor]
CHECKED_IMAGES = 8


@dataclass(frozen=True)
class Config:
    """Measure exported models beside float ones."""

    cases: tuple[str, ...] = (
        "resnet18:w8a8",
        "resnet18:w4a4",
        "resnet18:irnet",
        "resnet50:w8a8",
        "mobilenetv3_large_100:w8a8",
    )
    """MODEL:SCHEME."""
    batches: tuple[int, ...] = (1, 256)
    image_size: int = 224
    seconds: float = 1.0
    """Time spent sampling each latency."""
    output: Path = RESULTS / "deploy.jsonl"


@torch.no_grad()
def export_files(name: str, scheme: str, size: int, folder: Path) -> tuple[Path, Path]:
    """The packed and the ONNX file of a model whose statistics and ranges are set."""
    torch.manual_seed(0)
    model, images = fastbin.create_model(name, scheme), torch.randn(2, 3, size, size)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.0)  # timm starts some at 0, which would hide their layers from `check`
            module.bias.normal_(0, 0.1)
            module.momentum = 1.0
    model.train()(images)
    packed, onnx = (folder / f"{name}-{scheme}{suffix}" for suffix in (".safetensors", ".onnx"))
    fastbin.export(model, packed)
    fastbin.export(model, onnx, example=images)
    return packed, onnx


@torch.no_grad()
def check(found: Tensor, expected: Tensor) -> None:
    """An untrained low-bit net amplifies one moved code, so only its closest image is held to account."""
    found, expected = (logits.float().cpu() - logits.float().cpu().mean(0) for logits in (found, expected))
    similarity = torch.cosine_similarity(found, expected).max()
    if not similarity > 0.9:
        raise RuntimeError(f"The timed model computes something else: similarity {similarity:.2f}.")


def cpu_runners(packed: Path, onnx: Path, size: int) -> list[Runner]:
    """The first runs a batch in slices, and the second whole."""
    runner, images = fastbin.load(onnx), torch.randn(CHECKED_IMAGES, 3, size, size)
    check(runner(images), fastbin.load(packed)(images))
    whole: Any = copy.copy(runner)
    whole.slice_size = None
    return [runner, whole]


def compiled_float(name: str) -> Runner:
    """Freezing lets the compiler fold BatchNorm into the weights."""
    model = timm.create_model(name).eval().to("cuda", torch.bfloat16).to(memory_format=torch.channels_last)
    model.compile(dynamic=False, options={"freezing": True, "max_autotune": True})
    return Replay(model)


def gpu_runner(packed: Path, size: int) -> Runner:
    engine = fastbin.load(packed).cuda().to(memory_format=torch.channels_last)
    images = torch.randn(CHECKED_IMAGES, 3, size, size, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with fastbin.use_backend("torch"):
            expected = engine(images.contiguous(memory_format=torch.channels_last))
        check(Replay(engine)(images), expected)
    return Replay(engine, torch.bfloat16)


def measure(config: Config, device: torch.device, folder: Path) -> Iterator[Row]:
    size, on_gpu = config.image_size, device.type == "cuda"
    table = "Packed engine beside compiled float" if on_gpu else "ONNX Runtime on a CPU"

    def run(name: str, scheme: str) -> tuple[list[float], dict[int, list[float]]]:
        packed, onnx = export_files(name, scheme, size, folder)
        if on_gpu:
            runners = [compiled_float(name) if scheme == "float" else gpu_runner(packed, size)]
        else:
            runners = cpu_runners(packed, onnx, size)
        latencies = {}
        for batch in config.batches:
            images = torch.randn(batch, 3, size, size, device=device)
            images = images.to(torch.bfloat16, memory_format=torch.channels_last) if on_gpu else images
            calls = [partial(runner, images) for runner in (runners if batch > 1 else runners[:1])]
            latencies[batch] = [time_call(call, device, config.seconds).median_ms for call in calls]
        return [round(file.stat().st_size / 1e6, 2) for file in (packed, onnx)], latencies

    floats: dict[str, tuple[list[float], dict[int, list[float]]]] = {}
    for name, scheme in (case.split(":") for case in config.cases):
        floats[name] = (float_mb, _), float_ms = floats.get(name) or run(name, "float")
        (packed_mb, onnx_mb), latencies = run(name, scheme)
        case = {"model": name, "scheme": scheme}
        yield {
            "table": "File sizes",
            **case,
            "float MB": float_mb,
            "packed MB": packed_mb,
            "ONNX MB": onnx_mb,
        }
        for batch, ms in latencies.items():
            best_float = min(float_ms[batch])
            times = {"float ms": best_float, "quantized ms": ms[0], "speed-up": best_float / ms[0]}
            times |= {} if on_gpu else {"speed-up, unsliced": float_ms[batch][-1] / ms[-1]}
            yield {"table": f"{table}, {size} px", **case, "batch": batch} | {k: round(v, 2) for k, v in times.items()}


def main(config: Config) -> None:
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(config, device, Path(folder)):
            print(row, flush=True)
            append_row(config.output, row)


if __name__ == "__main__":
    main(tyro.cli(Config))
