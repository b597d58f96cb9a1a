"""Starting one model from another's weights, across schemes and heads."""

from os import PathLike
from typing import Any

from timm.models import split_model_name_tag
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.models.conversion import quantize
from fastbin.models.factory import create_model
from fastbin.models.files import is_saved, read_model_file, restore
from fastbin.schemes import Scheme, get_scheme


def _plain(key: str) -> str:
    """timm's feature extractors wrap a model in `model`, or flatten its children's names."""
    return key.removeprefix("model.").replace(".", "_")


def _load_what_fits(model: nn.Module, state: dict[str, Tensor]) -> None:
    saved = {_plain(key): tensor for key, tensor in state.items()}
    own = model.state_dict()
    fitting = {
        key: saved[_plain(key)]
        for key, mine in own.items()
        if _plain(key) in saved and saved[_plain(key)].shape == mine.shape
    }
    # Of a quantizer of another kind or width, only the range of the data still holds.
    changed = {
        key.removesuffix(".signature")
        for key, mine in own.items()
        if key.endswith(".signature") and fitting.get(key) != mine
    }
    model.load_state_dict(
        {key: t for key, t in fitting.items() if key.rpartition(".")[0] not in changed}, strict=False
    )


def open_model(
    source: str | PathLike[str], scheme: str | Scheme | None = None, **arguments: Any
) -> nn.Module:
    """A model to train, from a timm name or from a saved file or run folder.

    A name with a tag, such as resnet18.a1_in1k, brings its weights. A saved model is rebuilt with these
    timm arguments and this scheme (by default its own), and keeps every tensor that still fits.
    """
    if not is_saved(source):
        tagged = bool(split_model_name_tag(str(source))[1]) or ":" in str(source)
        return create_model(str(source), scheme or "float", **{"pretrained": tagged, **arguments})
    file = read_model_file(source)
    scheme = file.plan.scheme if scheme is None else get_scheme(scheme)
    if file.architecture is None or file.kind != "trainable":
        restore(file)  # says why it cannot be rebuilt
    assert file.architecture is not None
    arguments = {
        **file.architecture.arguments,
        **{key: value for key, value in arguments.items() if value is not None},
    }
    if arguments.pop("pretrained", False):
        raise FastbinError(f"{source} is a saved model, so it has no pretrained weights to fetch.")
    model = create_model(file.architecture.name, **arguments)
    _load_what_fits(model, file.state)  # some quantizers start from the weights
    _load_what_fits(quantize(model, scheme), file.state)
    model.metadata = file.metadata  # type: ignore[assignment]
    return model
