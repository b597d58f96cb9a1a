"""`fastbin plot`: one function for each figure. Imports are inside, so that --help is quick."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def tsne(
    model: Positional[str],
    data: str | None = None,
    bits: tuple[str, ...] | None = None,
    images: int = 1000,
    image_size: int | None = None,
    seed: int = 0,
    output: Path = Path("tsne.png"),
) -> None:
    """t-SNE of a model's features, one panel for each bit setting.

    Args:
        model: A run, a model file or a pretrained timm name.
        data: Labelled images; the validation split is drawn. None takes scikit-learn's digits.
        bits: Settings to quantize to after training, such as float w4a4 w2a4. None draws the model as it is.
        images: How many to draw, balanced over the classes.
        image_size: None suits the data and the model.
        seed: Of t-SNE.
        output: A .png, .pdf or .svg file.
    """
    from fastbin.cli.inspection import features_by_setting, image_task
    from fastbin.figures.representations import tsne_panels

    def draw() -> "Figure":
        task = image_task(model, data, images, image_size)
        return tsne_panels(*features_by_setting(task, bits), task.dataset.classes, seed)

    _write(draw, output)


def similarity(
    models: Positional[tuple[Path, ...]],
    data: str | None = None,
    layer: str | None = None,
    images: int = 200,
    output: Path = Path("similarity.png"),
) -> None:
    """Cosine similarity between the binary activations of images sorted by class, one panel for each model.

    Args:
        models: Runs or model files of binary nets.
        data: Labelled images; the validation split is drawn. None takes scikit-learn's digits.
        layer: The layer whose inputs are compared. None is the last binary one.
        images: How many to compare, balanced over the classes.
        output: A .png, .pdf or .svg file.
    """
    from fastbin.cli.inspection import binary_activations, image_task
    from fastbin.figures.representations import similarity_panels
    from fastbin.figures.runs import short_names

    def draw() -> "Figure":
        activations = {}
        for name, model in short_names(models).items():
            task = image_task(str(model), data, images, None)
            tapped, signs, labels = binary_activations(task, layer)
            activations[f"{name}, {tapped}"] = signs
        return similarity_panels(activations, labels, task.dataset.classes)

    _write(draw, output)


def weights(model: Positional[str], layers: tuple[str, ...] = ("*",), output: Path = Path("weights.png")) -> None:
    """A histogram of each layer's stored and quantized weights.

    Args:
        model: A run, a model file or a pretrained timm name.
        layers: Patterns of layer names, such as 'layer4.*'.
        output: A .png, .pdf or .svg file.
    """
    from fastbin.cli.inspection import layer_weights
    from fastbin.figures.representations import weight_histograms

    _write(lambda: weight_histograms(*layer_weights(model, layers)), output)


def bits(runs: Positional[tuple[Path, ...]], metric: str | None = None, output: Path = Path("bits.png")) -> None:
    """Accuracy against bit width: a line for each run with a sweep, and for each model trained at several.

    Args:
        runs: Run folders.
        metric: A key of result.json. None takes top1, ap50, miou or log_rmse.
        output: A .png, .pdf or .svg file.
    """
    from fastbin.figures.runs import bit_widths, read_sweeps, short_names

    _write(lambda: bit_widths(read_sweeps(short_names(runs)), metric), output)


def curves(
    runs: Positional[tuple[Path, ...]], metrics: tuple[str, ...] = (), output: Path = Path("compared.png")
) -> None:
    """The training curves of several runs, finished or not.

    Args:
        runs: Run folders.
        metrics: Keys of metrics.jsonl. By default the loss and the main score.
        output: A .png, .pdf or .svg file.
    """
    from fastbin.figures.runs import read_log, short_names, training_curves

    _write(
        lambda: training_curves({name: read_log(run) for name, run in short_names(runs).items()}, metrics),
        output,
    )


def predictions(
    run: Positional[Path],
    images: Positional[tuple[Path, ...]],
    count: int = 6,
    threshold: float = 0.5,
    output: Path = Path("predictions.png"),
) -> None:
    """Boxes, masks, segments, depth or classes, drawn over images.

    Args:
        run: A run folder, or a saved, packed or ONNX file.
        images: Image files, or folders of them.
        count: Images to take from each folder.
        threshold: The least score of a box that is drawn.
        output: A .png, .pdf or .svg file.
    """
    from fastbin.cli.inspection import draw_predictions

    _write(lambda: draw_predictions(run, images, count, threshold), output)


def _write(draw: Callable[[], "Figure"], output: Path) -> None:
    from fastbin.figures.canvas import check_picture_path, save_figure

    check_picture_path(output)
    save_figure(draw(), output.expanduser())  # shells leave the ~ of --output=~/a.png as it is
    print(f"Wrote {output}.")


PLOTS: dict[str, Callable[..., None]] = {
    plot.__name__: plot for plot in (tsne, similarity, weights, bits, curves, predictions)
}
