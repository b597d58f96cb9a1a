"""From a graph to steps: each chain gets its tiles, its buffers and its tables."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fastbin.deploy.cpu.buffers import CHANNELS_IN_A_WORD, Buffer, aligned_copy, allocate
from fastbin.deploy.cpu.filters import (
    borders,
    byte_offset,
    has_small_products,
    is_depthwise,
    pack_filters,
    product_of,
    starting_sums,
)
from fastbin.deploy.cpu.graph import Chain, Convolve, Feature, Graph, Head, NotCovered, Reduce, Window, operands
from fastbin.deploy.cpu.tiling import Tiling, choose_tiling, tasks_of
from fastbin.kernels.cpu.inference import heads, stages
from fastbin.kernels.cpu.inference.heads import Product
from fastbin.kernels.cpu.inference.steps import Place, Step
from fastbin.kernels.cpu.inference.tiles import Pixels
from fastbin.kernels.cpu.target import LANES

WORKSPACE, ALARM, INPUT, FIRST_OUTPUT = range(4)
"""The bases of a call."""
_EPILOGUE_DEPTH = 12
_SMALL_FILTERS = 96 * 1024
_LARGEST_WORKSPACE = 2**31 - 1  # positions are int32

_constants: WeakValueDictionary[bytes, np.ndarray] = WeakValueDictionary()


def _shared(array: np.ndarray) -> np.ndarray:
    """One copy of equal arrays, so that the plans for several sizes share their weights."""
    key = hashlib.sha256(array.data).digest() + f"{array.dtype}{array.shape}".encode()
    return _constants.setdefault(key, array)


def _pixels(memory: Any, distances: np.ndarray, tiling: Tiling) -> Pixels:
    """`distances` are in bytes, one for each output pixel or one for all."""
    elements = np.broadcast_to(distances.ravel(), tiling.pixels) // np.dtype(memory.dtype).itemsize
    return Pixels(memory, _shared(elements[tiling.pixel_numbers].astype(np.int32)))


def _packed(base: int, feature: Feature, tiling: Tiling) -> Pixels:
    """A caller's channels-last tensor."""
    return _pixels(Place(base, 0, np.float32), np.arange(tiling.pixels) * feature.channels * 4, tiling)


def _whole(buffer: Buffer, dtype: Any, tiling: Tiling) -> Pixels:
    return _pixels(buffer.place(dtype), buffer.corners(Window(), *buffer.feature.size[1:]), tiling)


def _with_slack(node: Any) -> Any:
    """A copy of a rule or a vector that whole tiles may read."""
    if isinstance(node, tuple):
        return type(node)(*map(_with_slack, node))
    return aligned_copy(node) if isinstance(node, np.ndarray) else node


def _needed(graph: Graph, outputs: Sequence[Feature]) -> list[Chain]:
    """The chains that the outputs depend on."""
    needed = {feature.chain for feature in outputs} | {graph.input.chain}
    for chain in reversed(graph.chains):
        if chain in needed and chain.head is not None:
            needed.add(chain.head.source.chain)
            needed.update(other.chain for stage in chain.stages for other in operands(stage))
    return [chain for chain in graph.chains if chain in needed]


def _depth(head: Head) -> int:
    """About how many instructions a step spends on each register."""
    if isinstance(head, Convolve):
        product, (_, inputs, height, width) = product_of(head), head.weights.shape
        words = height * width * -(-inputs // CHANNELS_IN_A_WORD[product])
        return words * (3 if product == "bits" else 1) + _EPILOGUE_DEPTH
    return (head.window.height * head.window.width if isinstance(head, Reduce) else 0) + _EPILOGUE_DEPTH


class Plan:
    """The steps that make `outputs` of one image, and the workspace that they need."""

    def __init__(self, graph: Graph, outputs: Sequence[Feature], threads: int, is_planar: bool) -> None:
        self._outputs, self._threads = outputs, threads
        self._buffers: dict[Feature, dict[Any, Buffer]] = defaultdict(dict)
        chains = _needed(graph, outputs)
        self._sources = {chain: self._request_source(chain) for chain in chains if chain.head is not None}
        for chain in chains:
            for stage in chain.stages:
                for other in operands(stage):
                    self._request(other, chain)
        tilings = {chain: self._tiling(chain) for chain in chains}
        buffers = [buffer for chain in chains for buffer in self._written_by(chain)]
        for buffer in buffers:
            tiling = tilings[buffer.feature.chain]
            buffer.channels = tiling.blocks * tiling.lanes

        images = self._images(graph.input, chains)
        self.takes_planar = is_planar and images is not None
        """Whether the input is read channels-first. Otherwise it must be channels-last."""
        if images is not None:
            images.channels, images.is_planar = graph.input.channels, is_planar
        self.workspace_size = allocate(buffers, self._overwrites(chains))
        if max(self.workspace_size, *(4 * math.prod(x.size) for x in (graph.input, *outputs))) > _LARGEST_WORKSPACE:
            raise NotCovered("an image this large")
        self.fills = [(buffer.offset, buffer.size, buffer.fill) for buffer in buffers if buffer.fill and buffer.layout]
        """The offset, size and float of each border that is not zero."""
        self.steps = [
            self._copy_rows(images) if chain.head is None and images else self._step(chain, tilings[chain])
            for chain in chains
        ]

    def _request(
        self, feature: Feature, reader: Chain, form: Product = "floats", rule: Any = None, fill: float = 0
    ) -> Buffer:
        key = form, fill, rule and tuple(np.asarray(part).tobytes() for part in rule)
        buffer = self._buffers[feature].setdefault(key, Buffer(feature, form, rule, fill))
        buffer.last_read = max(buffer.last_read, reader.order)
        return buffer

    def _request_source(self, chain: Chain) -> Buffer:
        head = chain.head
        assert head is not None
        if isinstance(head, Convolve):
            buffer = self._request(head.source, chain, product_of(head), head.rule)
        elif isinstance(head, Reduce):
            reaches_out = any(getattr(head.window.geometry, side) for side in ("top", "left", "bottom", "right"))
            buffer = self._request(head.source, chain, fill=-math.inf if head.divisors is None and reaches_out else 0)
        else:
            return self._request(head.source, chain)
        buffer.widen(head.window)
        return buffer

    def _written_by(self, chain: Chain) -> list[Buffer]:
        return [buffer for feature in chain.features for buffer in self._buffers[feature].values()]

    def _tiling(self, chain: Chain) -> Tiling:
        channels, height, width = chain.features[0].size
        repeats = any(isinstance(stage, stages.AddShortcut) and stage.period for stage in chain.stages)
        return choose_tiling(height * width, channels, _depth(chain.head), 2 * LANES if repeats else None)

    def _images(self, feature: Feature, chains: Sequence[Chain]) -> Buffer | None:
        """The input's buffer, if float convolutions alone read it. They take any layout, so whole rows are copied."""
        buffers = self._written_by(feature.chain)
        if feature.chain.stages or feature in self._outputs or [buffer.form for buffer in buffers] != ["floats"]:
            return None
        readers = [chain.head for chain, source in self._sources.items() if source is buffers[0]]
        are_dense = all(isinstance(head, Convolve) and head.window.geometry.groups == 1 for head in readers)
        is_operand = any(feature in operands(stage) for chain in chains for stage in chain.stages)
        return buffers[0] if are_dense and not is_operand else None

    def _overwrites(self, chains: Sequence[Chain]) -> dict[Buffer, Buffer]:
        """A sum may take the place of a shortcut that nothing else will read."""
        found = {}
        for chain in chains:
            reads = [(index, other) for index, stage in enumerate(chain.stages) for other in operands(stage)]
            written = [buffer for buffer in self._written_by(chain) if buffer.form == "floats"]
            if reads and written and written[-1].feature.depth > reads[-1][0]:
                old, new = self._request(reads[-1][1], chain), written[-1]
                fits = (old.feature.size, old.channels) == (new.feature.size, new.channels)
                if fits and old.last_read == chain.order and old is not self._sources[chain]:
                    found[new] = old
        return found

    def _copy_rows(self, images: Buffer) -> Step:
        channels, height, width = images.feature.size
        planes, length = (channels, width) if images.is_planar else (1, width * channels)
        piece = min(length, 4 * LANES)
        along = 4 * np.minimum(np.arange(0, length, piece), length - piece)  # the last piece overlaps the one before
        rows = (np.arange(height)[:, None] + np.arange(planes) * height) * length * 4
        starts = images.corners(Window(), height, 1) + np.arange(planes) * images.word_step
        tiling, count = Tiling(1, 4 * LANES, rows.size * len(along), piece), None if piece == 4 * LANES else piece
        source = _pixels(Place(INPUT, 0, np.float32), rows[..., None] + along, tiling)
        write = stages.WriteFloats(_pixels(images.place(np.float32), starts[..., None] + along, tiling), count)
        head = heads.Import(source, count, Place(ALARM, 0, np.int32))
        return Step(1, tiling.lanes, tasks_of(tiling, _EPILOGUE_DEPTH, self._threads), head, (write,))

    def _step(self, chain: Chain, tiling: Tiling) -> Step:
        head, epilogue = self._head(chain, tiling), self._writes(chain.features[0], tiling)
        for stage, feature in zip(chain.stages, chain.features[1:], strict=True):
            epilogue += [self._stage(stage, chain, tiling), *self._writes(feature, tiling)]
        tasks = tasks_of(tiling, _depth(chain.head), self._threads, getattr(head, "prefetches", False))
        return Step(tiling.rows, tiling.lanes, tasks, head, tuple(epilogue))

    def _head(self, chain: Chain, tiling: Tiling) -> Any:
        head, feature = chain.head, chain.features[0]
        if head is None:
            return heads.Import(_packed(INPUT, feature, tiling), feature.channels, Place(ALARM, 0, np.int32))
        source = self._sources[chain]
        if isinstance(head, Convolve):
            return _convolution(head, source, feature, tiling)
        if not isinstance(head, Reduce):
            return heads.Read(_whole(source, np.float32, tiling))
        corners = _pixels(source.place(np.float32), source.corners(head.window, *feature.size[1:]), tiling)
        taps = (source.taps(head.window) // 4).astype(np.int32)
        divisors = None if head.divisors is None else head.divisors.ravel()[tiling.pixel_numbers]
        return heads.Pool(corners, taps, len(taps), divisors)

    def _stage(self, stage: Any, chain: Chain, tiling: Tiling) -> Any:
        def resolved(part: Any) -> Any:
            if isinstance(part, Feature):
                return _whole(self._request(part, chain), np.float32, tiling)
            if isinstance(part, np.ndarray) and part.ndim == 3:
                return _pixels(aligned_copy(part), np.arange(tiling.pixels) * part.shape[2] * 4, tiling)
            return _with_slack(part)

        if isinstance(stage, stages.AddShortcut) and stage.period:
            stage = stage._replace(period=stage.period // tiling.lanes)
        return type(stage)(*map(resolved, stage))

    def _writes(self, feature: Feature, tiling: Tiling) -> list[Any]:
        writes = [_write(buffer, tiling) for buffer in self._buffers[feature].values()]
        bases = [base for base, output in enumerate(self._outputs, FIRST_OUTPUT) if output is feature]
        return writes + [stages.WriteFloats(_packed(base, feature, tiling), feature.channels) for base in bases]


def _write(buffer: Buffer, tiling: Tiling) -> Any:
    if buffer.form == "floats":
        return stages.WriteFloats(_whole(buffer, np.float32, tiling), None)
    target = _whole(buffer, np.uint8, tiling)
    if buffer.form == "bytes":
        return stages.WriteBytes(target, _with_slack(buffer.rule), byte_offset(buffer.rule) or None)
    thresholds = np.full(buffer.channels, np.nan, np.float32)  # nothing reaches NaN, so spare bits stay clear
    thresholds[: tiling.channels] = buffer.rule.thresholds
    return stages.WriteBits(target, aligned_copy(thresholds))


def _convolution(conv: Convolve, source: Buffer, out: Feature, tiling: Tiling) -> Any:
    product = source.form
    words, group_starts, tap_sums = pack_filters(conv, product, tiling.lanes)
    words, depth = _shared(words), words.shape[1]
    edges, starts = borders(conv, (out.height, out.width), tiling.pixel_numbers), None
    if tap_sums is not None:
        sums = starting_sums(conv, product, tap_sums, edges)
        if product == "bits" or sums.any():
            starts = Pixels(aligned_copy(sums), (edges.kinds * out.channels).astype(np.int32))
    corners, taps = source.corners(conv.window, out.height, out.width), source.taps(conv.window)
    if is_depthwise(conv):
        element = np.dtype(np.float32 if product == "floats" else np.uint8)
        pixels = _pixels(source.place(element), corners, tiling)
        return heads.Depthwise(product, pixels, (taps // element.itemsize).astype(np.int32), depth, words, starts)
    per_tap = depth // len(taps)
    return heads.Convolution(
        product=product,
        source=_pixels(source.place(words.dtype), corners, tiling),
        words=((taps[:, None] + np.arange(per_tap) * source.word_step) // 4).astype(np.int32),
        depth=depth,
        spans=(edges.spans * conv.window.width * per_tap).astype(np.int32),
        filters=words,
        group_starts=group_starts,
        starts=starts,
        per_mismatch=conv.rule.low - conv.rule.high if conv.rule is not None and product == "bits" else None,
        are_small=product == "bytes" and has_small_products(conv),
        prefetches=tiling.tiles > 1 and words.nbytes > max(source.size, _SMALL_FILTERS),
    )
