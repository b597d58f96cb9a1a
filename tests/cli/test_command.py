import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

import fastbin
from fastbin.cli.__main__ import COMMANDS, main
from fastbin.cli.plot import PLOTS
from fastbin.data import Preprocessing
from fastbin.figures import canvas
from fastbin.recipes import qat
from tests.data.image_sets import class_files, marked, write
from tests.deploy.trained import METADATA, SHALLOW, trained

CLASSES = METADATA["classes"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run, and photos filed under the class that its model gives them."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("cli"), trained("w4a4", "resnet18", 32, **SHALLOW)
    preprocessing = Preprocessing.for_model(model)
    files = [folder / f"{index}.png" for index in range(24)]
    for file in files:
        Image.fromarray(torch.randint(256, (4, 5, 3), dtype=torch.uint8).numpy()).save(file)
    with torch.no_grad():
        images = torch.stack([preprocessing.read(file) for file in files])
        model.fc.bias -= model(images).mean(0)
        model.fc.bias[0] = -100  # so that the photos hold only some of the classes
        answers = model(images).argmax(1)
    assert answers.unique().numel() > 2
    for file, answer in zip(files, answers, strict=True):
        (folder / "photos" / CLASSES[answer]).mkdir(parents=True, exist_ok=True)
        file.rename(folder / "photos" / CLASSES[answer] / file.name)
    fastbin.save(model, folder / "run" / "model.safetensors")
    for name in ("packed.safetensors", "model.onnx"):
        main(["export", str(folder / "run"), str(folder / name)])
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(command):
        capsys.readouterr()
        main(command.split())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("model", ["run", "packed.safetensors", "model.onnx"])
def test_eval_and_predict_give_the_trained_answers_from_every_kind_of_file(model, run):
    result = json.loads(run(f"eval {model} --data photos --split all --workers 0 --json").splitlines()[-1])
    assert (round(result["top1"], 6), result["samples"]) == (100, 24)
    records = [json.loads(line) for line in run(f"predict {model} photos --top 2 --batch-size 5 --json").splitlines()]
    assert len(records) == 24
    for record in records:
        assert record["image"].split("/")[1] == record["classes"][0]
        assert record["probabilities"][0] > record["probabilities"][1] > 0


def test_eval_lets_the_classes_that_the_data_lacks_compete(run, folder, tmp_path):
    first, *others = sorted((folder / "photos").iterdir())
    for name, photo in zip(("a", first.name), (next(other.iterdir()) for other in others), strict=False):
        (tmp_path / name).mkdir()
        for copy in ("1.png", "2.png"):
            (tmp_path / name / copy).write_bytes(photo.read_bytes())
    assert "top-1 0.00%" in run(f"eval run --data {tmp_path} --split all --workers 0")


def test_predict_goes_on_past_an_unreadable_file_and_keeps_names_on_one_line(folder, tmp_path, capsys):
    (tmp_path / "bad.jpg").write_text("not a picture")
    (tmp_path / "two\nlines\x1b[31m.png").write_bytes(next(folder.glob("photos/*/*")).read_bytes())
    with pytest.raises(SystemExit, match="1 of 2 images"):
        main(["predict", str(folder / "run"), str(tmp_path), "--top", "99"])
    out, errors = capsys.readouterr()
    (line,) = out.splitlines()
    assert line.split("\t")[0].endswith(r"two\nlines\x1b[31m.png")
    assert line.count("%") == len(CLASSES)
    assert "bad.jpg" in errors


def test_summary_of_a_name_a_run_and_its_packed_file(run):
    assert "irnet: 18 of 20 layers quantized" in run("summary resnet20_cifar --scheme irnet")
    assert "3x32x32" in run("summary run")
    assert "3x64x64" in run("summary run --image-size 64")
    assert run("summary packed.safetensors") == run("summary run")


@pytest.mark.parametrize("model", ["run", "packed.safetensors"])
def test_export_can_change_the_image_size(model, run, tmp_path):
    assert "MB" in run(f"export {model} {tmp_path}/large.safetensors --image-size 48")
    assert Preprocessing.for_model(fastbin.load(tmp_path / "large.safetensors")).size == 48


def test_list(run):
    assert [line.split()[0] for line in run("list models resnet2?_cif*").splitlines()] == ["resnet20_cifar"]
    assert "mobilenetv3_large_100" in run("list models").split()
    assert {"float", "irnet", "bbg", "lsq-wNaM"} <= set(run("list schemes").split())
    recipes = dict(line.split(maxsplit=1) for line in run("list recipes").splitlines())
    assert recipes["cmim_imagenet"].startswith("CMIM on ImageNet")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", COMMANDS),
        ("plot", PLOTS),
        ("eval --help", ["--data", "Example"]),
        ("plot curves --help", ["--metrics"]),
    ],
)
def test_help(command, words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(command.split())
    assert set(words) <= set(capsys.readouterr().out.replace(":", " ").split())


def test_plot_is_mounted(run, tmp_path):
    run(f"plot weights run --layers layer4.0.conv1 --output {tmp_path}/w.svg")
    assert (tmp_path / "w.svg").stat().st_size > 0


def test_plot_writes_into_the_home_folder_and_says_when_weights_are_random(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "untrained" in run("plot weights resnet20_cifar --layers fc --output=~/w.png")
    assert (tmp_path / "w.png").is_file()
    assert "untrained" not in run("plot weights run --layers fc --output=~/w.png")


def test_plot_draws_the_same_classes_from_every_kind_of_file(run, monkeypatch):
    drawn = []
    monkeypatch.setattr(canvas, "save_figure", lambda figure, path: drawn.append(figure))
    for model in ("run", "packed.safetensors", "model.onnx"):
        run(f"plot predictions {model} photos --count 4")
    saved, packed, onnx = ([panel.texts[0].get_text().split()[0] for panel in figure.axes] for figure in drawn)
    assert len(set(saved)) > 1
    assert saved == packed == onnx


def test_predict_names_imagenet_classes_in_words(run, tmp_path):
    model = trained("float", num_classes=2, width=0.25)
    fastbin.save(model, tmp_path / "model.safetensors", METADATA | {"classes": ["n01440764", "n99999999"]})
    line = run(f"predict {tmp_path} photos").splitlines()[0]
    assert {cell.rpartition(" ")[0] for cell in line.split("\t")[1:]} == {"n01440764 (tench)", "n99999999"}
    record = json.loads(run(f"predict {tmp_path} photos --json").splitlines()[0])
    assert sorted(record["classes"]) == ["n01440764", "n99999999"]


MISTAKES = {
    "summary resnet81": "Nearest: .*resnet18",
    "summary resnet18 --scheme irnat": "Nearest: irnet",
    "summary run --scheme w2a2": "scheme and classes of its own",
    "summary model.onnx": "no list of layers",
    "eval runs/none --data photos": "no model at",
    "eval rnu --data photos": "no file or folder 'rnu'",
    "eval resnet18 --data photos": "untrained",
    "eval run --data digits": "was not trained on",
    "eval run --data photos --batch-size 0": "at least 1",
    "predict run": "at least one image",
    "predict run run": "holds no images",
    "predict run photos --device tpu": "Cannot use the device",
    "export run run/model.safetensors": "trainable model",
    "export run model.tflite": r"\.safetensors or \.onnx",
    "export run model.onnx/inside.safetensors": "model.onnx",
    "list schemes irnat": "Nearest: irnet",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_is_one_message(command, run):
    with pytest.raises(SystemExit, match=f"^error: .*{MISTAKES[command]}"):
        run(command)


def test_a_backbone_does_not_pass_for_a_classifier(run, tmp_path):
    fastbin.save(trained("float", num_classes=0, width=0.25), tmp_path / "model.safetensors", {})
    with pytest.raises(SystemExit, match="backbone"):
        run(f"predict {tmp_path} photos")


def test_a_model_with_heads_loads_whole_and_is_no_classifier(run, tmp_path):
    from fastbin.tasks.dense.deeplab import Segmenter

    backbone = fastbin.create_model("resnet20_cifar", "irnet", features_only=True, width=0.25)
    Segmenter(backbone, Segmenter.spec_type(classes=("a", "b"), head_width=8)).save(tmp_path / "model.safetensors")
    loaded = fastbin.load(tmp_path)
    assert isinstance(loaded, Segmenter)
    assert "irnet: " in run(f"summary {tmp_path}")
    with pytest.raises(SystemExit, match="segmentation"):
        run(f"predict {tmp_path} photos")


def test_eval_scores_the_images_that_the_run_held_out_or_refuses(run, tmp_path):
    data = write(tmp_path / "data", class_files("", {"a": 0, "b": 200}, 20))
    config = qat.QatConfig(model="resnet20_cifar", width=0.25, scheme="float", data=str(data), max_steps=1)
    trained_run = qat.main(replace(config, held_out=0.05, output=tmp_path / "run"))
    moved = data.rename(tmp_path / "moved")
    command = f"eval {trained_run.folder} --data {moved} --json"

    def scores(command):
        printed = json.loads(run(command))
        return {key: printed[key] for key in ("top1", "loss", "samples")}

    result = scores(command)
    assert (result["samples"], result["loss"]) == (2, pytest.approx(trained_run.metrics["loss"]))
    write(moved, {"a/!new.png": marked(1)})
    for file in list(moved.glob("b/*")):
        file.rename(file.with_stem(file.stem[::-1] + "x"))
    assert scores(command) == pytest.approx(result)
    packed = tmp_path / "packed.safetensors"
    run(f"export {trained_run.folder} {packed}")
    assert scores(f"eval {packed} --data {moved} --json") == pytest.approx(result, rel=1e-4)
    assert json.loads(run(f"{command} --split all"))["samples"] == 41
    other = write(tmp_path / "other", {"a/x.png": marked(2), "b/y.png": marked(3)})
    with pytest.raises(SystemExit, match=r"no image that the run held out.*--split all"):
        run(f"eval {trained_run.folder} --data {other}")


@pytest.mark.parametrize("count", [1, 3])
def test_eval_takes_a_folder_of_one_class(count, run, folder, tmp_path):
    name = max((folder / "photos").iterdir(), key=lambda path: len(list(path.iterdir()))).name
    write(
        tmp_path, {f"{name}/{file.name}": file.read_bytes() for file in sorted(folder.glob(f"photos/{name}/*"))[:count]}
    )
    for data in (tmp_path, tmp_path / name):
        result = json.loads(run(f"eval run --data {data} --split all --json"))
        assert (result["top1"], result["samples"]) == (100, count)
    with pytest.raises(SystemExit, match="add --split all"):
        run(f"eval run --data {tmp_path / name}")


def test_a_model_of_one_size_is_run_at_it_and_exported_at_no_other(run, tmp_path):
    model = fastbin.create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=3)
    fastbin.save(model, tmp_path / "model.safetensors")
    assert len(run(f"predict {tmp_path} photos").splitlines()) == 24
    with pytest.raises(SystemExit, match="does not run at 48 px"):
        run(f"export {tmp_path} {tmp_path}/packed.safetensors --image-size 48")


def test_a_model_of_grey_images_is_refused(run, tmp_path):
    fastbin.save(fastbin.create_model("resnet20_cifar", in_chans=1, width=0.25), tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match="does not take RGB"):
        run(f"predict {tmp_path} photos")
