"""How `stored/` was written: by commit 35d7939 (0.1.0), which must be first on PYTHONPATH.

Never write a stored file with later code. The tests exist to notice that it would come out differently.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from cases import OBJECTIVES, RUNS, STOPPED_AT, STORED, launch, loss_curve, resumed_steps
from safetensors.torch import save_file

import fastbin
from fastbin.objectives.ssql import ssql_scheme

SIDE = 16
RESNET = "resnet20_cifar", {"width": 0.25}
STEMMED = "test_resnet", {"channels": (8, 8, 16, 16), "stem_width": 4}
VGG = "vgg_small", {"width": 0.03}
VIT = "test_vit", {"img_size": SIDE, "patch_size": 8, "embed_dim": 16, "depth": 1}
PACKED = {
    "irnet": (RESNET, "irnet"),
    "bbg": (STEMMED, "bbg"),
    "reactnet": (STEMMED, "reactnet"),
    "xnorpp": (VGG, "xnorpp"),
    "w4a4": (STEMMED, "w4a4"),
    "lsq-w3a2": (VGG, "lsq-w3a2"),
    "dorefa-w2a2": (VGG, "dorefa-w2a2"),
    "w4a32": (VGG, "w4a32"),
    "ssql-w5a6": (RESNET, ssql_scheme()),
    "vit-w8a8": (VIT, "w8a8"),
}


def trained(net, scheme):
    torch.manual_seed(0)
    model = fastbin.create_model(net[0], scheme, num_classes=4, **net[1])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.randn(8, 3, SIDE, SIDE)), torch.arange(8) % 4).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def steady_images(engine):
    """Two images whose codes stay as they are under noise some ten times float32's rounding."""
    images = torch.randn(200, 3, SIDE, SIDE).half().float()
    logits = engine(images)
    moved = torch.stack([engine(images + 3e-6 * torch.randn_like(images)) - logits for _ in range(8)])
    return images[moved.abs().amax((0, 2)).argsort()[:2]]


def write_packed():
    outputs = {}
    for name, (net, scheme) in PACKED.items():
        model, path = trained(net, scheme), STORED / "packed" / f"{name}.safetensors"
        if name.startswith("ssql"):
            fastbin.set_bits(model, weight=5, activation=6)
        fastbin.export(model, path, {"classes": list("abcd")})
        engine = fastbin.load(path)
        images = steady_images(engine)
        outputs |= {f"{name}/images": images.half(), f"{name}/logits": engine(images).detach().contiguous()}
    save_file(outputs, STORED / "packed_outputs.safetensors")


def write_runs():
    launch("qat --model vgg_small --width 0.03 --scheme float --image-size 8 --limit 200 --workers 0 --output float")
    shutil.copy("float/model.safetensors", "float.safetensors")
    (STORED / "runs").mkdir(parents=True)
    shutil.copy("float.safetensors", STORED / "runs")
    for name, command in RUNS.items():
        launch(f"{command} --output {name} --max-steps {STOPPED_AT}")
        (STORED / "runs" / name).mkdir()
        for file in ("config.json", "metrics.jsonl", "checkpoint.pt"):
            shutil.copy(Path(name, file), STORED / "runs" / name)
    write_numbers("resumed_steps.json", {name: resumed_steps(name) for name in RUNS})


def write_numbers(file, lists):
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(numbers)}" for name, numbers in lists.items())
    (STORED / file).write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_numbers("loss_curves.json", {name: loss_curve(name) for name in OBJECTIVES})
        write_packed()
        write_runs()
