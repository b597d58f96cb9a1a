"""A backbone with float heads, and the description from which the heads are rebuilt."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from os import PathLike
from typing import Any, ClassVar, Self, TypeVar

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from fastbin.data.images import ImageFile, read_image
from fastbin.data.preprocessing import UNSTATED_BIT_DEPTH
from fastbin.errors import FastbinError
from fastbin.models import save
from fastbin.models.files.model_file import IMAGE_RECORD


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    classes: tuple[str, ...] = ()
    image_size: int | None = None
    head_width: int = 256
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    bit_depth: int | None = UNSTATED_BIT_DEPTH
    """The bits in use in 16-bit files. None if the model has seen no such files."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 32 if field.name == "image_size" else 2
            if isinstance(value, int) and value < least:
                raise FastbinError(f"--{field.name.replace('_', '-')} must be at least {least}; got {value}.")

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        hashable: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
        return cls(**hashable)


class DownstreamModel(nn.Module):
    task: ClassVar[str]
    spec_type: ClassVar[type[HeadSpec]] = HeadSpec

    def __init__(self, backbone: nn.Module, spec: Any) -> None:
        super().__init__()
        self.spec: HeadSpec = spec
        self.frozen = False
        self.build(backbone)

    def build(self, backbone: nn.Module) -> None:
        """Add the modules that `spec` describes, with the backbone among them."""
        raise NotImplementedError

    @property
    def backbone(self) -> nn.Module:
        raise NotImplementedError

    def predict(self, images: Sequence[Tensor]) -> list[Any]:
        """One result for each uint8 (3, H, W) image, at the image's own size and whatever the others are."""
        raise NotImplementedError

    def read(self, file: ImageFile) -> Tensor:
        """An image file as `predict` takes it, with 16-bit files on the scale that the model was trained with."""
        return read_image(file, bit_depth=self.spec.bit_depth)

    def freeze_backbone(self) -> None:
        """Its weights, BatchNorm statistics and quantizer ranges all stay as they are."""
        self.frozen = True
        self.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def head_state(self) -> dict[str, Tensor]:
        """The state_dict without the backbone."""
        prefix = next(name for name, module in self.named_modules() if module is self.backbone) + "."
        return {key: value for key, value in self.state_dict().items() if not key.startswith(prefix)}

    def load_heads(self, state: Mapping[str, Tensor]) -> bool:
        """Load all of the heads, or none if any tensor does not fit."""
        own = self.head_state()
        fits = own.keys() == state.keys() and all(own[key].shape == state[key].shape for key in own)
        if fits:
            self.load_state_dict(state, strict=False)
        return fits

    def description(self) -> dict[str, Any]:
        """The metadata from which the heads are rebuilt."""
        return {"task": self.task, "head": asdict(self.spec)}

    def save(self, path: str | PathLike[str], metadata: Mapping[str, Any] | None = None) -> None:
        """An ordinary model file of the backbone, which other recipes can reuse, with the heads beside it."""
        own = getattr(self.backbone, "metadata", {})
        record = {IMAGE_RECORD: own[IMAGE_RECORD]} if IMAGE_RECORD in own else {}
        save(self.backbone, path, {**record, **(metadata or {}), **self.description()}, extra=self.head_state())


Model = TypeVar("Model", bound=DownstreamModel)


def in_groups(run: Callable[[list[Tensor]], Any], images: Sequence[Tensor]) -> list[Any]:
    """Run on the images of each shape together, and give the results in the images' order."""
    groups = defaultdict(list)
    for place, image in enumerate(images):
        groups[image.shape].append(place)
    results: dict[int, Any] = {}
    for places in groups.values():
        results.update(zip(places, run([images[place] for place in places]), strict=True))
    return [results[place] for place in range(len(images))]
