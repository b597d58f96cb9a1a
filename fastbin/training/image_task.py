"""What every recipe on whole images sets up: its processes, its data and its model."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fastbin.data import Augmentation, Batches, Preprocessing, Split, eval_batches, open_dataset, train_batches
from fastbin.data.bit_depth import bit_depth_to_train
from fastbin.data.record import Resumed
from fastbin.errors import FastbinError
from fastbin.models import full_precision
from fastbin.models.conversion.convert import plan_of
from fastbin.models.conversion.probe import probe
from fastbin.schemes import Scheme, get_scheme
from fastbin.training.config import TrainConfig
from fastbin.training.processes import say
from fastbin.training.recipe import start
from fastbin.training.sources import earlier_runs, has_weights, open_classifier


@dataclass(frozen=True, kw_only=True)
class ImageConfig(TrainConfig):
    """Train on whole images."""

    width: float | None = None
    """Multiplies the channels of fastbin's own nets, such as resnet20_cifar."""
    crop: float | None = None
    """Central share of an image that is evaluated. None suits the data and the model."""
    flip: bool = True
    """Mirror training images at random. Turn it off for digits and letters."""
    cache_size: int | None = None
    """Train from a cache of the images, shrunk once to this short side."""
    limit: int | None = None
    """Train on at most this many images, balanced over the classes."""
    label_fraction: float = 1.0
    """Train on this share of every class."""
    val_limit: int | None = None
    """Evaluate on at most this many images."""
    held_out: float | None = None
    """Evaluate on this share of the training images, leaving the validation split unseen."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("crop", "label_fraction", "held_out", low=0, high=1)
        self.require_range("width", low=0.01)
        self.require_range("limit", "val_limit", "cache_size", low=1)

    @property
    def learns_from(self) -> tuple[str, ...]:
        """The models whose training this run builds on."""
        return (self.model,)


class ImageTask:
    """Holds `process`, `dataset`, `model` and `preprocessing`, and makes this rank's loaders.

    `knows_classes` says whether the model's classifier was trained on the data set's classes.

    Args:
        scheme: Takes the place of `config.scheme`.
        need_labels: False also accepts images without classes.
        model_options: More arguments for timm. By default the model has one output for each class.
    """

    def __init__(
        self,
        config: ImageConfig,
        scheme: str | Scheme | None = None,
        need_labels: bool = True,
        **model_options: Any,
    ) -> None:
        self.config = config
        self.process = start(config)
        name = scheme or config.scheme
        scheme = get_scheme(name) if name else None
        earlier = earlier_runs(config, config.learns_from)
        data = open_dataset(
            config.data,
            limit=config.limit,
            val_limit=config.val_limit,
            held_out=config.held_out,
            need_labels=need_labels,
            cache_size=config.cache_size,
            earlier=earlier,
        )
        data = replace(data, mirror=data.mirror and config.flip)
        if config.label_fraction != 1:
            data = replace(data, train=data.train.fraction(config.label_fraction))
        self.dataset = data
        if config.width is not None:
            model_options["width"] = config.width
        options = {"num_classes": len(data.classes), **model_options}
        self.model, self.knows_classes = open_classifier(config.model, data.classes, scheme, **options)
        self.preprocessing = data.preprocessing(config.image_size, self.model)
        bit_depth = self.preprocessing.bit_depth
        if isinstance(earlier, Resumed) and (saved := earlier.metadata.get("preprocessing")):
            bit_depth = Preprocessing.from_json(saved).bit_depth
        elif config.epochs:
            bit_depth = bit_depth_to_train(bit_depth, data.bit_depth)
        self.preprocessing = replace(self.preprocessing, bit_depth=bit_depth)
        if data.bit_depth:
            say(f"16-bit files are read as {bit_depth}-bit: {2 ** (bit_depth or 0) - 1:,} is white.")
        size = self.preprocessing.size
        has_fixed_size = getattr(self.model, "pretrained_cfg", {}).get("fixed_input_size")
        if has_fixed_size and not _runs_at(self.model, size):
            self.model, _ = open_classifier(config.model, data.classes, scheme, **options, img_size=size)
        if not _runs_at(self.model, size):
            raise FastbinError(f"{config.model} does not run at {size} px. Try another --image-size.")
        if config.crop is not None:
            self.preprocessing = replace(self.preprocessing, crop=config.crop)
        say(
            f"{data.name}: {len(data.train):,} training and {len(data.val or ()):,} validation images, "
            f"{len(data.classes)} classes, {size} px."
        )
        origin = "trained" if has_weights(config.model) else "random"
        say(f"{config.model}: scheme {plan_of(self.model).scheme.name}, from {origin} weights.")

    @property
    def metadata(self) -> dict[str, Any]:
        """What the model file needs to classify an image, and to be scored on the same images again."""
        usage = {"classes": list(self.dataset.classes), "preprocessing": self.preprocessing.to_json()}
        return usage | self.dataset.split_metadata

    def train_batches(self, augmentation: Augmentation | None = None) -> Batches:
        return train_batches(
            self.dataset.train,
            self.preprocessing,
            augmentation or self.dataset.augmentation(self.preprocessing.size),
            batch_size=self.config.batch_size,
            seed=self.config.seed,
            **self._placement(),
        )

    def eval_batches(self, split: Split) -> Batches:
        batch_size = max(self.config.batch_size // self.config.accumulate, self.process.world_size)
        return eval_batches(split, self.preprocessing, batch_size=batch_size, **self._placement())

    def _placement(self) -> dict[str, Any]:
        return vars(self.process) | {"workers": self.config.workers}


def _runs_at(model: nn.Module, size: int) -> bool:
    try:
        with full_precision(model):  # its ranges may not be set yet
            probe(model, [1, 3, size, size])
    except FastbinError:
        return False
    return True
