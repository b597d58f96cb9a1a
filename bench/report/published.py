"""The papers' own figures. Those that could not be confirmed are left out."""

import re

_METHODS = ("float", "irnet", "irnet + CMIM", "rbnn", "rbnn + CMIM")

# Top-1 in percent, from tables 1 to 3 of the CMIM paper (arXiv 2207.02970).
TOP1: dict[tuple[str, str], dict[str, float]] = {
    place: dict(zip(_METHODS, figures, strict=True))
    for place, figures in {
        ("CIFAR-10", "resnet20_cifar"): (92.1, 86.5, 87.3, 87.0, 87.6),
        ("CIFAR-10", "resnet18_cifar"): (93.0, 91.6, 92.2, 92.2, 92.8),
        ("CIFAR-10", "vgg_small"): (94.1, 90.4, 92.0, 91.3, 92.2),
        ("CIFAR-100", "resnet20_cifar"): (70.7, 65.6, 68.1, 66.0, 68.2),
        ("CIFAR-100", "resnet18_cifar"): (72.5, 64.5, 71.2, 65.3, 71.4),
        ("CIFAR-100", "vgg_small"): (73.0, 67.0, 70.0, 67.4, 71.0),
        ("ImageNet", "resnet18"): (69.6, 58.1, 61.2, 59.9, 62.5),
        ("ImageNet", "resnet34"): (73.3, 62.9, 64.9, 63.1, 65.0),
    }.items()
}
TOP1["ImageNet", "reactnet_a"] = {"reactnet": 69.4, "reactnet + CMIM": 71.0}
# BBG (arXiv 1909.12117), as listed by Papers with Code.
TOP1["ImageNet", "resnet18"]["bbg"] = 59.4
TOP1["ImageNet", "resnet34"]["bbg"] = 62.6

_WEIGHTS = ("0.2", "0.4", "0.8", "1.6", "3.2", "6.4", "12.8")
# The CMIM paper's sweep of its weight, on IR-Net.
WEIGHT_SWEEP = {
    ("CIFAR-100", "resnet18_cifar"): dict(zip(_WEIGHTS, (68.21, 69.31, 70.67, 70.86, 71.09, 71.19, 71.17), strict=True))
}

# Points of top-1 that SSQL gains over SimSiam in linear evaluation (arXiv 2207.05432).
SSQL_GAINS = {
    ("CIFAR-10", "resnet18_cifar"): {"w3a3": 19.6, "w2a4": 22.7},
    ("CIFAR-100", "resnet50_cifar"): {"float": 3.7, "w4a4": 6.5, "w3a3": 15.0, "w2a4": 28.9},
    ("ImageNet", "resnet18"): {"float": 2.6, "w4a4": 16.1},
    ("ImageNet", "resnet50"): {"float": -0.2, "w4a4": 10.6},
}


def place_of(title: str, command: str) -> tuple[str, str]:
    """The data set that a table's title names, and the first model of a command."""
    data, model = re.search(r"CIFAR-10+|ImageNet", title), re.search(r"--model (\S+)", command)
    return data[0] if data else "", model[1] if model else ""


def published_top1(place: tuple[str, str], label: str) -> float | None:
    """Every form of CMIM stands beside the paper's one figure for it."""
    if sweep := re.fullmatch(r"irnet \+ CMIM, paper's settings, weight (\S+)", label):
        return WEIGHT_SWEEP.get(place, {}).get(sweep[1])
    method = label.partition(",")[0].removesuffix(" teacher")
    plain = label in (method, "float teacher", f"{method}, plain PyTorch peer")
    return TOP1.get(place, {}).get(method) if plain or method.endswith("CMIM") else None
