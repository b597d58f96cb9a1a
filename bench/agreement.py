"""Do a model's exports predict what it does? python -m bench.agreement MODEL --data DATA

All run on the CPU, on the validation split.
"""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from torch import Tensor

import fastbin
from bench.rows import RESULTS, append_row
from fastbin.data import Preprocessing, eval_batches, open_dataset

EXPORTS = {"packed": "model.safetensors", "ONNX": "model.onnx", "ONNX, QDQ": "qdq.onnx"}


@dataclass(frozen=True)
class Config:
    """Compare a trained model with its packed and ONNX files."""

    run: tyro.conf.Positional[Path]
    """A run folder or a saved model."""
    data: str
    label: str
    """The model, in words."""
    budget: str
    """How it was trained, in words."""
    training: str
    """The command that made the run, with RUN for its folder."""
    note: str = ""
    limit: int | None = None
    output: Path = RESULTS / "accuracy" / "deploy.jsonl"


def compare(found: Tensor, trained: Tensor, labels: Tensor) -> dict[str, float]:
    """A count, then percentages. The interval is the half-width of a paired one for the change in top-1."""
    change = (found == labels).double() - (trained == labels).double()
    shares = {
        "top1": (found == labels).double().mean(),
        "top1 change": change.mean(),
        "95% interval": 1.96 * change.std() / math.sqrt(len(change)),
    }
    percent = {name: round(100 * float(share), 3) for name, share in shares.items()}
    return {"equal predictions": int((found == trained).sum()), **percent}


@torch.no_grad()
def main(config: Config) -> None:
    models = {"trained": fastbin.load(config.run)}
    with tempfile.TemporaryDirectory() as folder:
        for kind, name in EXPORTS.items():
            fastbin.export(models["trained"], Path(folder, name), qdq="QDQ" in kind)
            models[kind] = fastbin.load(Path(folder, name))
    dataset = open_dataset(config.data, val_limit=config.limit)
    assert dataset.val is not None
    batches = eval_batches(dataset.val, Preprocessing.for_model(models["trained"]), batch_size=100)
    columns = [
        torch.stack([batch["labels"], *(model(batch["images"]).argmax(1) for model in models.values())])
        for batch in map(batches.prepare, batches.epoch(0))
    ]
    labels, *predictions = torch.cat(columns, 1)
    settings = config.run / "config.json"
    for kind, found in zip(models, predictions, strict=True):
        row = {
            "table": f"Exports beside the trained model, {len(labels):,} {dataset.name} test images",
            "label": f"{config.label}, {kind}",
            "seed": json.loads(settings.read_text()).get("seed", 0) if settings.is_file() else 0,
            "command": f"{config.training} && python -m bench.agreement RUN --data {dataset.name}",
            "budget": config.budget,
            "metrics": compare(found, predictions[0], labels),
            "note": config.note,
        }
        print(append_row(config.output, row)["label"], row["metrics"])


if __name__ == "__main__":
    main(tyro.cli(Config))
