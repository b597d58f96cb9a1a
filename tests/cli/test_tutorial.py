"""Runs the commands of docs/tutorial.md as they are written, and the ONNX example of docs/onnx.md."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

DOCS = Path(__file__).parents[2] / "docs"


def write_photos(folder):
    """Crops of scikit-learn's two photographs."""
    random = np.random.default_rng(0)
    for name, file in (("flowers", "flower.jpg"), ("temples", "china.jpg")):
        (folder / name).mkdir(parents=True)
        photo = load_sample_image(file)
        for index, (top, left) in enumerate(random.integers(100, size=(16, 2))):
            Image.fromarray(photo[top : top + 300, left : left + 400]).save(folder / name / f"{index}.jpg")


@pytest.mark.hub
def test_five_commands_lead_from_photos_to_an_onnx_file(tmp_path, monkeypatch, capsys):
    commands = re.findall(r"```sh\n(.*?)\n```", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    assert len(commands) == 5
    write_photos(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    outputs = []
    for command in commands:
        done = subprocess.run(shlex.split(command), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        outputs.append(done.stdout)
    result = json.loads(Path("runs/photos/result.json").read_text())
    assert f"top-1 {result['top1']:.2f}%" in outputs[3]
    answers = [line.split("\t")[1].split()[0] for line in outputs[4].splitlines()]
    assert len(answers) == 16
    assert answers.count("flowers") >= 14

    examples = re.findall(r"```python\n(.*?)```", (DOCS / "onnx.md").read_text(), re.DOTALL)
    Path("photos/temples/0.jpg").rename("photo.jpg")
    exec(next(code for code in examples if "import onnxruntime" in code), {})
    assert capsys.readouterr().out == "temples\n"
