import re
import shutil

import pytest
import torch
from torch import nn

import fastbin
from fastbin.calibration import Sensitivity, allocate_bits, sensitivity
from fastbin.cli.quantize import quantize
from fastbin.errors import FastbinError
from fastbin.layers import quantize_layer, quantized_layers


def run(folder, output, **flags):
    quantize(str(folder / "float.safetensors"), **{"data": str(folder / "photos"), "images": 8} | flags, output=output)
    return fastbin.load(output)


def test_a_folder_without_labels_gives_a_file_and_its_agreement(folder, tmp_path, capsys):
    for file in (folder / "photos").rglob("*.png"):
        shutil.copy(file, tmp_path / f"{file.parent.name}{file.name}")
    model = run(folder, tmp_path / "out.safetensors", data=str(tmp_path))
    error = re.search(r"On 6 other images: agreement .* logit error ([\d.]+)%\.$", capsys.readouterr().out)
    assert 0 < float(error[1]) < 10
    assert model.metadata["classes"][-1] == "grey"


def test_a_size_is_met_by_all_layers_together(folder, tmp_path):
    model = run(folder, path := tmp_path / "out.safetensors", size=0.07, plot=tmp_path / "layers.png",
                overrides=("layer2.0.conv1=w3a8",))  # fmt: skip
    bits = {name: int(layer.weight_quantizer.bits) for name, layer in quantized_layers(model).items()}
    assert 0.066 < path.stat().st_size / 1e6 <= 0.07
    assert {"conv1", "fc"} < bits.keys()
    assert bits.pop("layer2.0.conv1") == 3
    assert len(set(bits.values())) > 1
    assert (tmp_path / "layers.png").stat().st_size > 0


def test_top1_is_given_where_the_model_has_not_seen_the_images(folder, tmp_path, capsys):
    run(folder, tmp_path / "out.safetensors")
    assert "top-1" not in capsys.readouterr().out  # the file may have been trained on any of them
    for index, file in enumerate(sorted((folder / "photos").rglob("*.png"))):
        (place := tmp_path / "split" / ("train" if index % 2 else "val") / file.parent.name).mkdir(0o777, True, True)
        shutil.copy(file, place)
    run(folder, tmp_path / "out.safetensors", data=str(tmp_path / "split"))
    assert re.search(r"On 21 other .* top-1 [\d.]+% \(float [\d.]+%\)", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("out.pt", {}, "ends in"),
        ("out.onnx", {"size": 1.0}, "a byte for each weight"),
        ("out.safetensors", {"size": float("nan")}, "positive"),
        ("out.safetensors", {"size": 0.001}, "needs --size 0.0"),
        ("out.safetensors", {"scheme": "irnet"}, "need training"),
    ],
)
def test_refusals(folder, tmp_path, name, flags, message):
    with pytest.raises(FastbinError, match=message):
        run(folder, tmp_path / name, **flags)
    assert not list(tmp_path.iterdir())


def test_sensitivity_predicts_the_error_of_rounding():
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64)).eval(), torch.randn(128, 32)
    expected = model(x)
    quantize_layer(model[0], 6, None)
    predicted = sensitivity(model, [x])["0"]
    assert predicted.weights == 32 * 64
    assert list(predicted.errors.values()) == sorted(predicted.errors.values(), reverse=True)
    assert predicted.errors[6] == pytest.approx(((model(x) - expected).square().mean() / expected.var()).item(), 0.3)


def test_bits_go_where_they_remove_the_most_error():
    layers = {
        name: Sensitivity(800, {bits: weight * 4.0**-bits for bits in range(2, 9)})
        for name, weight in {"touchy": 20, "calm": 1}.items()
    }
    assert allocate_bits(layers, 850) == {"touchy": 5, "calm": 3}
    assert allocate_bits(layers, 1e9) == {"touchy": 8, "calm": 8}
    with pytest.raises(FastbinError, match="400 bytes"):
        allocate_bits(layers, 399)
