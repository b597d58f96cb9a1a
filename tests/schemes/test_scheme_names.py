import json
from dataclasses import asdict, replace

import pytest

from fastbin import FastbinError, Scheme, get_scheme
from fastbin.schemes import BINARY_SCHEMES, BlockForm


@pytest.mark.parametrize("name", ["w2a4", "W2A4", "2w4a", " 2W4A "])
def test_both_spellings_in_any_case(name):
    scheme = get_scheme(name)
    assert (scheme.name, scheme.weight.bits, scheme.activation.bits) == ("w2a4", 2, 4)


def test_32_bits_are_float():
    assert get_scheme("lsq-w4a32").activation is None
    assert get_scheme("w32a4").weight is None
    assert get_scheme("w32a32").is_float


def test_a_scheme_is_binary_if_its_activations_are():
    assert all(get_scheme(name).is_binary for name in [*BINARY_SCHEMES, "w4a1", "IRNet"])
    assert not any(get_scheme(name).is_binary for name in ["w1a2", "w1a32", "float"])


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("ir-net", "irnet"),
        ("w9a4", "w8a4"),
        ("lsq-w0a4", "lsq-w1a4"),
        ("lqs-w4a4", "lsq-w4a4"),
        ("w4a", "w4a"),
    ],
)
def test_a_wrong_name_is_told_the_nearest(name, nearest):
    with pytest.raises(FastbinError, match=f"Nearest: {nearest}"):
        get_scheme(name)


def test_wrong_fields_are_refused():
    with pytest.raises(FastbinError, match="Nearest: gated"):
        BlockForm("gate")
    with pytest.raises(FastbinError, match="Nearest: outputs"):
        replace(get_scheme("w4a4"), placement="output")
    with pytest.raises(FastbinError, match="Nearest: 8"):
        replace(get_scheme("w4a4").weight, bits=16)


@pytest.mark.parametrize("name", [*BINARY_SCHEMES, "pact-w4a1", "w4a32", "float"])
def test_a_scheme_passes_through_json(name):
    scheme = replace(get_scheme(name), overrides={"fc": "w8a8", "layer1": get_scheme("bbg")})
    assert Scheme.from_dict(json.loads(json.dumps(asdict(scheme)))) == scheme
