"""How close a quantized classifier's answers are to the float one's."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Comparison:
    """All but `images` are in percent."""

    images: int
    agreement: float
    """How often the two name the same class."""
    logit_error: float
    """The norm of the logits' difference over that of the float logits, after each image's mean is taken off."""
    top1: float | None
    float_top1: float | None

    @classmethod
    def of(cls, logits: Tensor, float_logits: Tensor, labels: Tensor | None = None) -> "Comparison":
        """The logits are [images, classes], and the labels [images]."""
        ours, theirs = (each.float() - each.float().mean(1, keepdim=True) for each in (logits, float_logits))

        def share(answers: Tensor, wanted: Tensor) -> float:
            return 100 * (answers.argmax(1) == wanted).float().mean().item()

        error = 100 * ((ours - theirs).norm() / theirs.norm()).item()
        top1, float_top1 = (None if labels is None else share(each, labels) for each in (ours, theirs))
        return cls(len(ours), share(ours, theirs.argmax(1)), error, top1, float_top1)
