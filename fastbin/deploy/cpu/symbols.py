"""A stand-in for a batch of images, which writes the PyTorch functions that are called on it into a graph."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair

from fastbin.deploy.cpu.graph import Convolve, Feature, Graph, NotCovered, Reduce, Window
from fastbin.kernels.cpu.inference import stages
from fastbin.kernels.cpu.target import LANES
from fastbin.ops.geometry import Geometry


def require(condition: Any, what: str) -> None:
    if not condition:
        raise NotCovered(what)


def array_of(tensor: Tensor) -> np.ndarray:
    """A copy: a tensor that NumPy has viewed must be summed on every call."""
    return tensor.detach().clone().numpy()


def floats(tensor: Tensor) -> np.ndarray:
    require(isinstance(tensor, Tensor) and tensor.dtype == torch.float32 and tensor.is_cpu, "float32 on the CPU")
    values = array_of(tensor)
    require(np.isfinite(values).all(), "weights that are not finite")  # a code would hide them
    return values


class Symbol:
    """[1, C, H, W], or if `is_flat` [1, C * H * W]. With `copies`, the feature's channels repeat."""

    dtype, device, is_cpu, is_cuda = torch.float32, torch.device("cpu"), True, False

    def __init__(self, graph: Graph, feature: Feature, is_flat: bool = False, copies: int = 1) -> None:
        self.graph, self.original, self.is_flat, self.copies = graph, feature, is_flat, copies
        self.is_shared = feature is graph.input

    @classmethod
    def __torch_function__(cls, function: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(function in _FUNCTIONS, getattr(function, "__name__", "a function"))
        return _FUNCTIONS[function](*args, **(kwargs or {}))

    @property
    def feature(self) -> Feature:
        if self.copies > 1:
            picks = np.tile(np.eye(self.original.channels, dtype=np.float32), (self.copies, 1))
            self.original, self.copies = _mixed(self.graph, self.original, picks), 1
        return self.original

    @property
    def shape(self) -> torch.Size:
        channels, height, width = self.original.size
        size = channels * self.copies, height, width
        return torch.Size((1, math.prod(size)) if self.is_flat else (1, *size))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def like(self, feature: Feature) -> "Symbol":
        return Symbol(self.graph, feature, self.is_flat)

    def through(self, stage: Any, inplace: bool = False) -> "Symbol":
        return self._replaced(self.like(self.graph.apply(self.feature, stage)), inplace)

    def _replaced(self, result: "Symbol", inplace: bool) -> "Symbol":
        if not inplace:
            return result
        require(not self.is_shared, "a change in place that another tensor would show")
        self.original = result.feature
        return self

    def per_channel(self, numbers: Any) -> np.ndarray:
        """A number, or a tensor with one for all channels or for each, as one for each."""
        values = floats(numbers) if isinstance(numbers, Tensor) else np.asarray(numbers, np.float32)
        require(values.size == 1 or values.size == self.shape[1] == self.feature.channels, "one number a channel")
        return np.broadcast_to(values.reshape(-1), self.feature.channels)

    def _combined(self, kind: type, other: Any) -> "Symbol":
        if isinstance(other, Symbol):
            require(self.is_flat == other.is_flat, "operands of two ranks")
            # The stage joins the chain of the larger operand, or of the later one.
            first, second = sorted((self, other), key=lambda x: (x.shape.numel(), x.feature.chain.order))
            require(first.feature.size in (second.feature.size, (second.feature.channels, 1, 1)), "this broadcast")
            return second.through(kind(first.feature))
        if not isinstance(other, Tensor):
            return self.through(kind(self.per_channel(other)))
        whole = other.expand(self.shape)
        if self.is_flat or all(
            size == 1 or step == 0 for size, step in zip(whole.shape[2:], whole.stride()[2:], strict=True)
        ):
            return self.through(kind(self.per_channel(whole[0] if self.is_flat else whole[0, :, 0, 0])))
        return self.through(kind(floats(whole[0].permute(1, 2, 0))))

    def plus_shortcut(self, shortcut: "Symbol", gate: Tensor | None) -> "Symbol":
        require(shortcut.shape == self.shape, "a shortcut of another shape")
        repeats = shortcut.copies > 1 and shortcut.original.channels % (2 * LANES) == 0
        source = shortcut.original if repeats else shortcut.feature
        gates = None if gate is None else self.per_channel(gate)
        return self.through(stages.AddShortcut(source, gates, source.channels if repeats else None))

    def __add__(self, other: Any) -> "Symbol":
        return self._combined(stages.Add, other)

    def __mul__(self, other: Any) -> "Symbol":
        return self._combined(stages.Multiply, other)

    def __iadd__(self, other: Any) -> "Symbol":
        return self._replaced(self + other, True)

    def __imul__(self, other: Any) -> "Symbol":
        return self._replaced(self * other, True)

    __radd__, __rmul__, add, mul, add_, mul_ = __add__, __mul__, __add__, __mul__, __iadd__, __imul__

    def __getitem__(self, index: Any) -> "Symbol":
        whole = slice(None)
        require(len(index) == self.ndim == 4 and index[:2] == (whole, whole), "this index")
        require(all(part.start is None and part.stop is None for part in index[2:]), "this index")
        window = Window(1, 1, Geometry(index[2].step or 1, index[3].step or 1))
        return self._view(self.like(self.graph.slide(Reduce(self.feature, window))))

    def _view(self, view: "Symbol") -> "Symbol":
        self.is_shared = view.is_shared = True
        return view

    def reshape(self, *shape: Any) -> "Symbol":
        shape = torch.empty(self.shape, device="meta").reshape(*shape).shape
        require(shape in ((1, self.shape.numel()), (1, *self.feature.size)), "this reshape")
        return self._view(Symbol(self.graph, self.feature, is_flat=len(shape) == 2))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Symbol":
        require(start_dim == 1 and end_dim in (-1, self.ndim - 1), "this flatten")
        return self.reshape(1, -1)

    def mean(self, dim: Any, keepdim: bool = False) -> "Symbol":
        require(self.ndim == 4 and sorted(axis % 4 for axis in dim) == [2, 3], "this mean")
        _, height, width = self.feature.size
        reduced = Reduce(self.feature, Window(height, width), np.full((1, 1), height * width, np.float32))
        return Symbol(self.graph, self.graph.slide(reduced), is_flat=not keepdim)

    def sigmoid(self) -> "Symbol":
        return self.through(stages.Curve("sigmoid"))

    def contiguous(self) -> "Symbol":
        return self


def _mixed(graph: Graph, source: Feature, picks: np.ndarray) -> Feature:
    """Channels moved about by a matrix of zeros and ones, which is exact."""
    return graph.slide(Convolve(source, Window(), picks[:, :, None, None]))


def convolved(x: Symbol, weights: np.ndarray, geometry: Geometry, rule: Any = None) -> Symbol:
    """A convolution. On a flat x it is a linear layer, whose window is the whole feature."""
    if x.is_flat:
        require(weights.shape[1:] == (x.shape[1], 1, 1), "a linear layer of another size")
        weights = weights.reshape(-1, *x.feature.size)
    return x.like(
        x.graph.slide(Convolve(x.feature, Window(weights.shape[2], weights.shape[3], geometry), weights, rule))
    )


def biased(x: Symbol, bias: Tensor | None) -> Symbol:
    return x if bias is None else x.through(stages.Add(x.per_channel(bias)))


def normalized(x: Symbol, normalize: Callable[[Tensor, bool], Tensor]) -> Symbol:
    """BatchNorm, with the very factors and terms that PyTorch rounds to.

    `normalize(x, centred)` is PyTorch's, and unless `centred` leaves out the mean and the bias.
    """
    ones = torch.ones(2, x.shape[1], 1, 1, dtype=torch.float32, device="cpu")
    factor, term = normalize(ones, False)[0], normalize(0 * ones, True)[0]
    return x.through(stages.Affine(x.per_channel(factor), x.per_channel(term)))


def clamped(x: Symbol, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Symbol:
    low, high = (float(bound) if math.isfinite(bound) else None for bound in (min_val, max_val))
    return x if low is None and high is None else x.through(stages.Clamp(low, high), inplace)


def _conv2d(
    x: Symbol, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Symbol:
    require(not (x.is_flat or isinstance(padding, str)), "this convolution")
    geometry = Geometry._make((*_pair(stride), *_pair(padding), *_pair(padding), *_pair(dilation), groups))
    return biased(convolved(x, floats(weight), geometry), bias)


def _linear(x: Symbol, weight: Tensor, bias: Tensor | None = None) -> Symbol:
    require(x.is_flat, "a linear layer along the width")
    return biased(convolved(x, floats(weight)[:, :, None, None], Geometry()), bias)


def _batch_norm(
    x: Symbol,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Symbol:
    require(not training, "statistics of the batch")

    def normalize(values: Tensor, centred: bool) -> Tensor:
        return F.batch_norm(values, running_mean * centred, running_var, weight, bias if centred else None, eps=eps)

    return normalized(x, normalize)


def _pool_window(x: Symbol, size: Any, stride: Any, padding: Any, dilation: Any, pooled: Tensor) -> Window:
    """The window that gives a result the size of `pooled`. Rounding that size up adds to the far borders."""
    size, stride, padding, dilation = (np.array(_pair(each)) for each in (size, stride or size, padding, dilation))
    beyond = (np.array(pooled.shape[2:]) - 1) * stride + dilation * (size - 1) + 1 - padding - x.shape[2:]
    return Window(
        int(size[0]), int(size[1]), Geometry(*np.concatenate([stride, padding, beyond.clip(0), dilation]).tolist())
    )


def _ones(x: Symbol) -> Tensor:
    require(not x.is_flat, "a pool over a vector")
    return torch.ones(1, 1, *x.shape[2:], dtype=torch.float64, device="cpu")


def _max_pool(
    x: Symbol,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Symbol:
    require(not return_indices, "a pool's indices")
    options = kernel_size, stride, padding, dilation
    window = _pool_window(x, *options, F.max_pool2d(_ones(x), *options, ceil_mode))
    return x.like(x.graph.slide(Reduce(x.feature, window)))


def _avg_pool(
    x: Symbol,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Symbol:
    options = kernel_size, stride or kernel_size, padding
    sums, means = (F.avg_pool2d(_ones(x), *options, ceil_mode, count_include_pad, by) for by in (1, divisor_override))
    divisors = (sums / means).round()[0, 0].float().numpy()
    return x.like(x.graph.slide(Reduce(x.feature, _pool_window(x, *options, 1, sums), divisors)))


def _adaptive_avg_pool(x: Symbol, output_size: Any) -> Symbol:
    windows, rests = np.divmod(x.shape[2:], _pair(output_size))
    require(not rests.any(), "an adaptive pool with uneven windows")
    return _avg_pool(x, windows.tolist())


def _pad(x: Symbol, pad: Any, mode: str = "constant", value: float | None = None) -> Symbol:
    require(mode == "constant" and not x.is_flat and len(pad) <= 6 and min(pad) >= 0, "this padding")
    left, right, top, bottom, before, after = (*pad, 0, 0, 0, 0)[:6]
    feature, geometry = x.feature, Geometry(1, 1, top, left, bottom, right)
    if left or right or top or bottom:
        require(value in (None, 0, -math.inf), "this padding")
        size = geometry.output_size(x.shape, (1, feature.channels, 1, 1))
        feature = x.graph.slide(Reduce(feature, Window(1, 1, geometry), None if value else np.ones(size, np.float32)))
    if before or after:
        require(not value, "this padding")
        picks = np.eye(before + feature.channels + after, feature.channels, -before, np.float32)
        feature = _mixed(x.graph, feature, picks)
    return x.like(feature)


def _cat(parts: Any, dim: int = 0) -> Symbol:
    require(dim == 1 and all(part is parts[0] for part in parts) and not parts[0].is_flat, "cat")
    return Symbol(parts[0].graph, parts[0].feature, copies=len(parts))


def _dropout(x: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    require(not (training and p), "dropout in training")
    return x


def _curve(name: Any) -> Callable:
    return lambda x, inplace=False: x.through(stages.Curve(name), inplace)


def _leak(x: Symbol, negative_slope: Any = 0.01, inplace: bool = False) -> Symbol:
    return x.through(stages.Leak(x.per_channel(negative_slope)), inplace)


_FUNCTIONS: dict[Callable, Callable] = {
    F.conv2d: _conv2d,
    F.linear: _linear,
    F.batch_norm: _batch_norm,
    F.max_pool2d: _max_pool,
    F.avg_pool2d: _avg_pool,
    F.adaptive_avg_pool2d: _adaptive_avg_pool,
    F.pad: _pad,
    F.dropout: _dropout,
    F.relu: lambda x, inplace=False: clamped(x, 0, math.inf, inplace),
    F.relu6: lambda x, inplace=False: clamped(x, 0, 6, inplace),
    F.hardtanh: clamped,
    F.leaky_relu: _leak,
    F.prelu: _leak,
    F.hardswish: _curve("hardswish"),
    F.hardsigmoid: _curve("hardsigmoid"),
    F.silu: _curve("silu"),
    torch.sigmoid: Symbol.sigmoid,
    torch.flatten: Symbol.flatten,
    torch.cat: _cat,
    Tensor.mul: lambda constant, x: x * constant,
}
