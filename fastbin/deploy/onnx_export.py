"""A model as a checked ONNX graph: the traced float graph, with each marker written out in standard operators."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from fastbin.deploy.check import TOLERANCE, Decision, Pass, compare, require_finite
from fastbin.deploy.check_inputs import Probe, Subject
from fastbin.deploy.onnx_codes import FormWriter
from fastbin.deploy.onnx_graph import all_nodes, inputs_of
from fastbin.deploy.onnx_model import (
    ARCHITECTURE_KEY,
    METADATA_KEY,
    QDQ_KEY,
    SIGNATURE_KEY,
    SLICES_KEY,
    Signature,
    open_session,
)
from fastbin.deploy.onnx_products import IntegerForm
from fastbin.deploy.onnx_qdq import QdqForm
from fastbin.deploy.onnx_ranges import estimated_range, plan_grids, round_first_layer
from fastbin.deploy.onnx_sites import Interval, Site, Steps
from fastbin.deploy.onnx_trace import trace
from fastbin.errors import FastbinError

PRODUCER = "fastbin"
_INPUT_MARGIN = 2  # one bit, for inputs that were not seen or are normalised a little differently
_QDQ_TOLERANCE = 10 * TOLERANCE  # its biases are rounded


def _written(traced: onnx.ModelProto, form: FormWriter) -> onnx.ModelProto:
    """A model of the form's nodes, less those that no output needs."""
    form.write_all()
    source, read, kept = traced.graph, set(form.steps.outputs), []
    for node in reversed(form.write.nodes):
        if read.intersection(node.output):
            read.update(inputs_of([node]))
            kept.append(node)
    constants = [tensor for name, tensor in (form.steps.constants | form.write.constants).items() if name in read]
    graph = helper.make_graph(kept[::-1], source.name, source.input, source.output, constants)
    part: Any
    for part in (*all_nodes(graph.node), *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # the exporter's notes hold stack traces, and so this machine's paths
        part.ClearField("doc_string")
    standard = [opset for opset in traced.opset_import if not opset.domain]
    version = helper.find_min_ir_version_for(standard)
    return helper.make_model(graph, opset_imports=standard, ir_version=version, producer_name=PRODUCER)


class _Runner:
    """Runs a model in ONNX Runtime, and shows some of its inner values beside its outputs."""

    def __init__(self, model: onnx.ModelProto, qdq: bool, inner: Sequence[str] = ()) -> None:
        graph, count = model.graph, len(model.graph.output)
        made = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(made.intersection(inner)))
        self.inputs, self.outputs = ([value.name for value in values] for values in (graph.input, graph.output))
        try:
            self.session = open_session(model.SerializeToString(), qdq)
        except Exception as error:  # its errors share no narrower class
            raise FastbinError(f"ONNX Runtime cannot load the export: {error}") from error
        del graph.output[count:]

    def __call__(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        feed = {name: tensor.contiguous().numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}
        try:
            results = self.session.run(None, feed)
        except Exception as error:
            raise FastbinError(f"ONNX Runtime cannot run the export: {error}") from error
        return dict(zip(self.outputs, map(torch.from_numpy, results), strict=True))


def _checked(
    graph: onnx.ModelProto,
    form: FormWriter,
    model: nn.Module,
    probe: Probe,
    inner: Sequence[str] = (),
) -> dict[str, Tensor]:
    """Compare a graph with the model, and return its codes and the `inner` values."""
    qdq, places = isinstance(form, QdqForm), [place.name for place in form.decided.values()]
    values = _Runner(graph, qdq, [*inner, *places])(probe.inputs.tensors())
    decisions = {}
    for call, place in form.decided.items():
        if (found := values.get(place.name)) is not None:
            found = found.short() + place.lowest if found.dtype == torch.uint8 else found
            decisions[call] = Decision(found.permute(0, 3, 1, 2) if place.is_channels_last else found, place.slack)
    compare(
        Pass([values[name] for name in form.steps.outputs], decisions),
        model,
        probe.inputs,
        _QDQ_TOLERANCE if qdq else TOLERANCE,
    )
    return values


def _integer_graph(traced: onnx.ModelProto, steps: Steps, model: nn.Module, probe: Probe) -> onnx.ModelProto:
    graph = _written(traced, form := IntegerForm(steps))
    _checked(graph, form, model, probe)
    return graph


def _input_range(metadata: dict[str, Any]) -> Interval | None:
    """What the model's input can be, as calibration saw it or as its preprocessing makes it."""
    ends = list(metadata.get("input_range") or ())
    if {"mean", "std"} <= (how := metadata.get("preprocessing") or {}).keys():
        ends += [(pixel - mean) / std for pixel in (0, 1) for mean, std in zip(how["mean"], how["std"], strict=True)]
    return Interval(_INPUT_MARGIN * min(ends), _INPUT_MARGIN * max(ends)) if ends else None


def _qdq_graph(
    traced: onnx.ModelProto, steps: Steps, model: nn.Module, probe: Probe, pixels: Interval | None
) -> onnx.ModelProto:
    """What is compared with the model is the graph before the roundings that training did not have."""
    sites = [step for step in steps.all if isinstance(step, Site) and step.has_integer_product and step.is_image]
    graph = _written(traced, form := QdqForm(steps, {}))
    values = _checked(graph, form, model, probe, [site.output for site in sites])
    estimates = {}
    for site in sites:
        assert site.rounding is not None
        if site.output not in values:  # no output depends on it
            continue
        codes = values[form.decided[site.rounding.call].name]
        estimates[site.output] = estimated_range(site, values[site.output].numpy(), codes.numpy())
    estimates |= {} if pixels is None else round_first_layer(steps, pixels)
    return _written(traced, QdqForm(steps, plan_grids(steps, estimates)))


def _rows_are_independent(run: _Runner, probe: Probe) -> bool:
    """Whether each output has a row for each input, which the rest of the batch does not change."""
    pairs = list(zip(probe.inputs.tensors(), probe.batched, strict=True))
    first = list(run(probe.inputs.tensors()).values())
    require_finite(first, "The export's output")
    if not all(probe.batched):
        return False
    # A mirror image could have the statistics of the original, so the other sample is scaled too.
    other = [torch.cat([t[:1], t[1:] / 2 if t.is_floating_point() else t[:1]]) for t, _ in pairs]
    second, alone = run(other).values(), run([t[:1] for t, _ in pairs]).values()
    return all(
        a.shape[:1] == (2,) and single.shape == (1, *a.shape[1:]) and a.shape == b.shape and torch.equal(a[0], b[0])
        for a, b, single in zip(first, second, alone, strict=True)
    )


def _architecture(model: nn.Module) -> dict[str, Any] | None:
    """How timm builds the float model, for `fastbin bench`, if that is known and is plain data."""
    with suppress(AttributeError, TypeError):
        fields = asdict(model.fastbin_architecture)  # type: ignore[call-overload, arg-type]
        fields["arguments"] |= {"num_classes": model.num_classes} if hasattr(model, "num_classes") else {}
        return json.loads(json.dumps(fields))
    return None


def to_onnx(subject: Subject, metadata: dict[str, Any], qdq: bool) -> onnx.ModelProto:
    """The engine's graph in float32, after it has been compared with the model. This uses the engine up."""
    model, engine, probe = subject.model, subject.engine.float(), subject.probe
    signature = Signature.of(model, probe.inputs)
    traced, layout = trace(engine, probe, list(signature.named(probe.inputs)), subject.output_name)
    steps = Steps(traced.graph, engine)
    if qdq:
        graph = _qdq_graph(traced, steps, model, probe, _input_range(metadata))
    else:
        graph = _integer_graph(traced, steps, model, probe)
    properties = {
        METADATA_KEY: metadata,
        ARCHITECTURE_KEY: _architecture(model),
        QDQ_KEY: qdq,
        SLICES_KEY: _rows_are_independent(_Runner(graph, qdq), probe),
        SIGNATURE_KEY: signature._replace(outputs=layout)._asdict(),
    }
    helper.set_model_props(graph, {key: json.dumps(value) for key, value in properties.items()})
    onnx.checker.check_model(graph)
    return graph


def is_export(content: bytes) -> bool:
    """Whether these are the bytes of an ONNX file that fastbin wrote, and that no other tool has made its own."""
    try:
        model = onnx.load_model_from_string(content)
    except Exception:  # protobuf's, whose class depends on its build
        return False
    return model.producer_name == PRODUCER and any(entry.key == METADATA_KEY for entry in model.metadata_props)
