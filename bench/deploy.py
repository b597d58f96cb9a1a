"""File sizes, and inference latency beside float and int8 peers: python -m bench.deploy

On a GPU the packed engine meets the compiled bf16 model, each as a CUDA graph. On a CPU the packed engine and both
ONNX forms meet the float model in ONNX Runtime, and that runtime's own static int8 of it, there and in OpenVINO
(`pip install --no-deps openvino`, which leaves out its telemetry). The weights are random, which changes neither
sizes nor times.
"""

import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import tyro
from torch import Tensor, nn

import fastbin
from bench.rows import RESULTS, Row, append_row, cores
from bench.runtimes import HAS_OPENVINO, Runner, in_onnx_runtime, in_openvino, quantize_with_onnx_runtime
from bench.timing import time_call
from fastbin.deploy import Replay

CHECKED_IMAGES = 8
ROUNDS_AT_BATCH_1 = 3
SPIN_SECONDS = 0.05
"""Long enough for the threads of the runtime before to stop spinning."""
PACKED, ONNX, QDQ, PEER_INT8 = ".safetensors", ".onnx", ".qdq.onnx", ".int8.onnx"


@dataclass(frozen=True)
class Config:
    """Measure exported models beside float and int8 ones."""

    cases: tuple[str, ...] = (
        "resnet18:reactnet",
        "resnet18:w8a8",
        "resnet34:reactnet",
        "reactnet_a:reactnet",
        "resnet50:w8a8",
        "mobilenetv3_large_100:w8a8",
        "resnet18:w4a4",
        "resnet18:irnet:160",
        "resnet26:w8a8:208",
    )
    """MODEL:SCHEME, or MODEL:SCHEME:PIXELS."""
    batches: tuple[int, ...] | None = None
    """None is 1 and 32 on a CPU, and 1 and 256 on a GPU."""
    image_size: int = 224
    seconds: float = 0.15
    """Time spent sampling each latency in each round. On a CPU, a larger batch than 1 gets three calls."""
    onnx: bool = True
    """On a CPU, also time our own ONNX files."""
    files: Path | None = None
    """A folder that keeps the exports for another run."""
    output: Path = RESULTS / "deploy.jsonl"


class Case(NamedTuple):
    model: str
    scheme: str
    size: int
    folder: Path

    @property
    def in_float(self) -> "Case":
        return self._replace(scheme="float")

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.model}-{self.scheme}-{self.size}{suffix}"


@torch.no_grad()
def export_files(case: Case, suffixes: list[str]) -> None:
    """Of a model whose statistics and ranges are set."""
    missing = [suffix for suffix in suffixes if not case.file(suffix).exists()]
    if not missing:
        return
    torch.manual_seed(0)
    model, images = fastbin.create_model(case.model, case.scheme), torch.randn(2, 3, case.size, case.size)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.0)  # timm starts some at 0, which would hide their layers from `check`
            module.bias.normal_(0, 0.1)
            module.momentum = 1.0
    with fastbin.use_backend("torch"):
        model.train()(images)
    for suffix in missing:
        if suffix == PEER_INT8:
            quantize_with_onnx_runtime(case.file(ONNX), case.file(suffix), images)
        else:
            metadata = {"input_range": [float(images.min()), float(images.max())]}
            fastbin.export(model, case.file(suffix), metadata, example=images, qdq=suffix == QDQ)


def export_all(cases: list[Case], own: list[str], of_float: list[str]) -> None:
    """One process for each core."""
    jobs = dict.fromkeys(cases, own) | dict.fromkeys((case.in_float for case in cases), of_float)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(cores(), len(jobs)), context, torch.set_num_threads, (1,)) as pool:
        list(pool.map(export_files, jobs, jobs.values()))


@torch.no_grad()
def check(found: Tensor, expected: Tensor) -> None:
    """An untrained low-bit net amplifies one moved code, so only its closest image is held to account."""
    found, expected = (logits.float().cpu() - logits.float().cpu().mean(0) for logits in (found, expected))
    similarity = torch.cosine_similarity(found, expected).max()
    if not similarity > 0.9:
        raise RuntimeError(f"The timed model computes something else: similarity {similarity:.2f}.")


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


def gpu_latencies(config: Config, case: Case) -> Iterator[Row]:
    runners = compiled_float(case.model), gpu_runner(case.file(PACKED), case.size)
    for batch in config.batches or (1, 256):
        images = torch.randn(batch, 3, case.size, case.size, device="cuda")
        images = images.to(torch.bfloat16, memory_format=torch.channels_last)
        theirs, ours = (time_call(partial(run, images), images.device, config.seconds).median_ms for run in runners)
        table = f"Packed engine beside compiled float, {case.size} px"
        yield {"table": table, "batch": batch, "float ms": theirs, "quantized ms": ours, "speed-up": theirs / ours}


def cpu_contestants(config: Config, case: Case, shape: torch.Size) -> dict[str, Callable[[], list[Runner]]]:
    def onnx_runtime(path: Path) -> Callable[[], list[Runner]]:
        return partial(in_onnx_runtime, path, shape[0])

    found: dict[str, Callable[[], list[Runner]]] = {
        "packed": lambda: [fastbin.load(case.file(PACKED))],
        "float ORT": onnx_runtime(case.in_float.file(ONNX)),
        "int8 ORT": onnx_runtime(case.in_float.file(PEER_INT8)),
        "int8 OpenVINO": partial(in_openvino, case.in_float.file(PEER_INT8), shape),
    }
    if config.onnx:
        found |= {
            "default in ORT": onnx_runtime(case.file(ONNX)),
            "QDQ in ORT": onnx_runtime(case.file(QDQ)),
            "QDQ in OpenVINO": partial(in_openvino, case.file(QDQ), shape),
        }
    return {name: make for name, make in found.items() if HAS_OPENVINO or "OpenVINO" not in name}


@torch.no_grad()
def check_on_cpu(config: Config, case: Case) -> None:
    """The QDQ files and the int8 peers round more than the model does, and `export` has checked ours."""
    engine, images = fastbin.load(case.file(PACKED)), torch.randn(CHECKED_IMAGES, 3, case.size, case.size)
    with fastbin.use_backend("torch"):
        expected = engine(images)
    check(engine(images), expected)
    if config.onnx:
        check(fastbin.load(case.file(ONNX))(images), expected)


@torch.no_grad()
def cpu_latencies(config: Config, case: Case) -> Iterator[Row]:
    """All take turns, since a shared machine's speed drifts. Each is credited with its best median."""
    check_on_cpu(config, case)
    for batch in config.batches or (1, 32):
        images = torch.randn(batch, 3, case.size, case.size)
        runners = {name: make() for name, make in cpu_contestants(config, case, images.shape).items()}
        ms = dict.fromkeys(runners, float("inf"))
        rounds, seconds = (ROUNDS_AT_BATCH_1, config.seconds) if batch == 1 else (1, 0)
        for name in list(runners) * rounds:
            for run in runners[name]:
                time.sleep(SPIN_SECONDS)
                ms[name] = min(ms[name], time_call(partial(run, images), images.device, seconds).median_ms)
        peers: Row = {name: ms.pop(name) for name in ("float ORT", "int8 ORT", "int8 OpenVINO") if name in ms}
        packed, best_int8 = ms.pop("packed"), min(list(peers.values())[1:])
        common = {"pixels": str(case.size), "batch": batch}
        common |= {} if HAS_OPENVINO else {"note": "OpenVINO is not installed, so it was not run."}
        ratios = {"over float": peers["float ORT"] / packed, "over int8": best_int8 / packed}
        yield {"table": "The packed engine on a CPU, in ms", **common, "packed": packed, **peers, **ratios}
        if ms:
            ratios = {"default over float": peers["float ORT"] / ms["default in ORT"]}
            ratios["best over int8"] = best_int8 / min(ms.values())
            yield {"table": "ONNX files on a CPU, in ms", **common, **ms, **ratios}


def measure(config: Config, folder: Path) -> Iterator[Row]:
    on_gpu = torch.cuda.is_available()
    parts = [f"{case}:{config.image_size}".split(":") for case in config.cases]
    cases = [Case(model, scheme, int(size), folder) for model, scheme, size, *_ in parts]
    own = [PACKED] if on_gpu or not config.onnx else [PACKED, ONNX, QDQ]
    export_all(cases, own, [PACKED] if on_gpu else [ONNX, PEER_INT8])
    for case in cases:
        files = {"float MB": case.in_float.file(PACKED if on_gpu else ONNX), "packed MB": case.file(PACKED)}
        files |= {"ONNX MB": case.file(ONNX)} if ONNX in own else {}
        sizes = {"table": "File sizes"} | {name: file.stat().st_size / 1e6 for name, file in files.items()}
        for row in itertools.chain([sizes], (gpu_latencies if on_gpu else cpu_latencies)(config, case)):
            rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
            yield {"table": row["table"], "model": case.model, "scheme": case.scheme} | rounded


def main(config: Config) -> None:
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as temporary:
        folder = config.files or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for row in measure(config, folder):
            print(row, flush=True)
            append_row(config.output, row)


if __name__ == "__main__":
    main(tyro.cli(Config))
