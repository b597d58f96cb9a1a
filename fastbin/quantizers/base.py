"""What every quantizer has in common: its spec, its bit width, and state that names its owner."""

import math
import sys
import zlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.ops.ranges import BATCHES
from fastbin.quantizers.registry import Registry
from fastbin.quantizers.spec import QuantizerSpec

_ONE = 2**32  # in fixed point
_WHOLE_PART = int(sys.byteorder == "little")
_AVERAGING_ERROR = 1e-5


def _in_fixed_point(bits: Tensor) -> Tensor:
    return (bits.long() * _ONE + _ONE // 2).view(1)


class Quantizer(nn.Module):
    """The base of `InputQuantizer` and `WeightQuantizer`. While `enabled` is False its layer works in float.

    Its state has a `signature` that stands for its spec, so that the state of another quantizer is refused.
    """

    adjustable: ClassVar[bool] = False
    """Whether `set_bits` may change the bit width."""
    only_binary: ClassVar[bool] = False
    """Whether a spec of more than one bit is refused."""
    approximates: ClassVar[bool] = False
    """Whether the output is close to the input, so that a float pass shows the same ranges."""
    undecayed: ClassVar[tuple[str, ...]] = ()
    """Parameters that weight decay must not touch."""
    registry: ClassVar[Registry[Any] | None] = None
    signature: Tensor
    fixed_point_bits: Tensor
    """The bit width plus a half. Averaging models truncates integers, which would turn a plain 3 into 2."""
    trained_bits: Tensor
    """In the same form, the width at which a gradient last passed, or 0."""

    def __init__(self, spec: QuantizerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.enabled = True
        identity = f"{spec.kind} {spec.bits} {sorted(spec.options.items())}"
        if self.registry is not None and self.registry.get(spec.kind) is not type(self):
            identity += f" {type(self).__name__}"  # put into a layer by hand: the spec would build another
        self._signature = zlib.crc32(identity.encode())
        self._buffers["bits"] = torch.tensor(spec.bits)  # for the state alone, which brings it up to date
        self.register_buffer("signature", torch.tensor(self._signature))
        self.register_buffer("fixed_point_bits", _in_fixed_point(torch.tensor(spec.bits)))
        self.register_buffer("trained_bits", torch.zeros(1, dtype=torch.int64))
        self._awaits_gradient = True

    @property
    def bits(self) -> Tensor:
        """The current bit width: a 0-d integer tensor, which may be written in place."""
        return self.fixed_point_bits.view(torch.int32)[_WHOLE_PART]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bits":  # a module would only replace the plain copy
            self._buffers[name], self.fixed_point_bits = value.long().clone(), _in_fixed_point(value)
        else:
            super().__setattr__(name, value)

    @property
    def is_trained(self) -> bool:
        """Whether training has passed a gradient through it at its present width. This reads from the device."""
        return int(self.trained_bits) // _ONE == int(self.bits)

    def forget_data(self) -> None:
        """Drop what was measured or learned for weights that its layer no longer has."""

    def note_new_bits(self, lasting: bool) -> None:
        """Widths that are drawn anew for each step are not `lasting`, and training at them does not count."""
        self._awaits_gradient = lasting

    def note_output(self, output: Tensor) -> None:
        """Take note of its layer's output, whose gradient shows that it is being trained."""
        if self._awaits_gradient and self.adjustable and self.training and self.enabled and output.requires_grad:
            if torch.compiler.is_compiling():  # where a hook may change nothing
                self.trained_bits.copy_(self.fixed_point_bits)
            else:
                output.register_hook(self._note_gradient)

    def _note_gradient(self, _: Tensor) -> None:
        self.trained_bits.copy_(self.fixed_point_bits)
        self._awaits_gradient = False

    @property
    def has_own_forward(self) -> bool:
        """Whether a subclass, or this one instance, computes its values in a `forward` of its own."""
        raise NotImplementedError

    @property
    def is_hooked(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks)

    def overrides(self, method: str, base: type) -> bool:
        return getattr(type(self), method) is not getattr(base, method) or method in self.__dict__

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.spec.options.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`Module.type` casts integers too, which would lose the widths and the signature."""
        exact = {name: self._buffers[name] for name in ("bits", "signature", "fixed_point_bits", "trained_bits")}
        super()._apply(fn, recurse)
        for name, before in exact.items():
            after = self._buffers[name]
            if before is not None and after is not None and after.dtype != before.dtype:
                self._buffers[name] = before.to(after.device)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        plain = self._buffers["bits"]
        assert plain is not None
        if type(plain) is Tensor:  # not a tracer's stand-in
            with torch.inference_mode(plain.is_inference()):
                plain.copy_(self.bits)
                self.signature.fill_(self._signature)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.get(prefix + "signature")
        if saved is not None and not saved.is_meta and not self._is_own(saved):
            raise FastbinError(
                f"{prefix[:-1]} is a {self.spec.bits}-bit {self.spec.kind} quantizer, and this state was "
                "saved from another. Use fastbin.load for the saved scheme, or fastbin.models.open_model "
                "to change it."
            )
        super()._load_from_state_dict(state_dict | self._exact_widths(state_dict, prefix), prefix, *args, **kwargs)
        self._awaits_gradient = True

    def _exact_widths(self, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """0.1.0 saved the plain width alone. Such a quantizer counts as trained, unless its range is unset."""
        exact, bits = self.fixed_point_bits, state.get(prefix + "bits")
        if bits is not None:
            plain = _in_fixed_point(bits.round() if bits.is_floating_point() else bits)
            exact = state.get(prefix + "fixed_point_bits", plain).long()
        trained = state.get(prefix + "trained_bits", self.trained_bits)
        if prefix + "signature" in state and prefix + "trained_bits" not in state and self.adjustable:
            ranges = state.get(prefix + "range.state")
            trained = exact * (ranges is None or bool(ranges[0, BATCHES] > 0))
        return {prefix + "fixed_point_bits": exact, prefix + "trained_bits": trained}

    def _is_own(self, signature: Tensor) -> bool:
        """In an average of saved states, it has been through float32."""
        return math.isclose(signature.item(), self._signature, rel_tol=_AVERAGING_ERROR)
