"""The docs hold what the stored rows say, and the tables are right for rows from a GPU too."""

import re
import shutil

import pytest

from bench.report.__main__ import Config, main, pages
from bench.report.headlines import ENGINE_TABLE
from bench.report.markdown import fill
from bench.rows import RESULTS, ROOT, append_row

PAGES = ("bench/timings.md", "bench/accuracy.md", "docs/performance.md", "docs/results.md")


def test_the_docs_match_the_stored_rows():
    for path, page in pages(RESULTS, ROOT).items():
        assert path.read_text(encoding="utf-8") == page, "run `python -m bench.report`"
        for picture in re.findall(r"\]\((images/[^)]+)\)", page):
            assert (path.parent / picture).exists()


@pytest.fixture
def report(tmp_path):
    """Adds made-up rows as if from another machine, and gives all pages."""
    for name in PAGES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def make(**files):
        for name, rows in files.items():
            for row in rows:
                file = "accuracy/topic.jsonl" if name == "accuracy" else f"{name}.jsonl"
                append_row(tmp_path / "out" / file, {"hardware": "Test card"} | row)
        main(Config(add=(tmp_path / "out",), results=tmp_path / "results", root=tmp_path))
        return "".join((tmp_path / name).read_text(encoding="utf-8") for name in PAGES)

    return make


def timed(section, case, contender, ms, run="2", size="full", **fields):
    times = {"median_ms": ms, "low_ms": 0.9 * ms, "high_ms": 1.1 * ms} if ms else {}
    names = {"section": section, "case": case, "contender": contender}
    return names | {"run": run, "size": size, "precision": "bf16"} | times | fields


def step(contender, ms, case="BBG net", **fields):
    shape = {"batch": 256, "side": 224, "goals": [3, 2], "first_loss": 7.0, "peak_mib": 100 * ms}
    return timed("steps", case, contender, ms, **shape | fields)


def test_ratios_are_against_the_best_peer_of_the_same_run(report, tmp_path):
    rates = {"bytes_per_s": 1e12, "float_operations_per_s": 1e14, "integer_operations_per_s": 2e14}
    counted = {"case": "BBG net", "batch": 256, "side": 224, "launches": 9, "bytes_saved": 1e9, "peak_bytes": 1e9}
    counted |= {"bytes_moved": 4e9, "forward_operations": 2e11, "backward_operations": 4e11}
    work = {"bytes": 1e9, "float_operations": 0, "integer_operations": 1e11, "of_resnets": True}
    page = report(
        counts=[counted | {"contender": name} for name in ("fastbin", "eager", "float")],
        timings=[
            *(step(name, 1, run="1") for name in ("fastbin", "eager", "torchao")),
            timed("ceilings", "machine", "PyTorch", None, **rates),
            timed("tests", "kernels and peers", "fastbin", None, passed=5, failed=0, finished=False),
            *(step(name, ms) for name, ms in {"fastbin": 10, "eager": 50, "Brevitas": 40, "compiled": 30}.items()),
            *(step(name, ms) for name, ms in {"compiled, max-autotune": 25, "fastbin, own loop": 20}.items()),
            step("float, compiled", 12, first_loss=1.0),
            timed("steps", "BBG net", "Brevitas, compiled", None, error="Unsupported: graph break"),
            step("fastbin", 3, run="3"),  # a run that was cut short before any peer
            *(step(name, 0.5, run="4", size="toy") for name in ("fastbin", "eager")),
            step("fastbin", 10, "CMIM net"),
            step("eager", 77, "CMIM net", first_loss=9.0),
            *(timed("kernels", f"Convolution: {n}", "fastbin", 2, **work) for n in "ab"),
            *(timed("kernels", f"Convolution: {n}", "cuDNN", ms, **work) for n, ms in (("a", 2), ("b", 8))),
            timed("kernels", "Convolution: a", "float", 1, **work),
        ],
    )
    assert (
        "| BBG net | 256, 224 | 10.0 ±10% | 50.0 ±10% | 40.0 ±10% (Brevitas) | 25.0 ±10% | 12.0 ±10% "
        "| 4.00x (goal 3x) | 2.50x (goal 2x) | 5.00 | 1,000 / 5,000 |"
    ) in page
    assert "| BBG net | 20.0 ±10% | 2.50x |" in page
    assert "- BBG net, Brevitas, compiled: Unsupported: graph break" in page
    assert "7.70x" not in page
    assert "CMIM net: no ratio" in page
    assert "| a | 2.00 ±10% | 2.00 ±10% | 1.00 ±10% | 1.00x | 50% | 50.0 |" in page
    assert "over 2 layers of ResNet-18 and ResNet-50: 2.00x" in page
    assert "5 passed, 0 failed, cut short" in page
    assert "No GPU timing is stored" not in page
    assert "toy" not in page
    assert (tmp_path / "bench" / "images" / "steps-test-card-full-bf16.png").exists()


def test_the_headline_sets_each_job_beside_its_fastest_peer(report):
    steps = [step(name, ms, "CMIM resnet18") for name, ms in {"fastbin": 10, "eager": 50, "compiled": 25}.items()]
    engine = {
        "table": ENGINE_TABLE,
        "model": "resnet18",
        "scheme": "reactnet",
        "pixels": "224",
        "batch": 1,
        "packed": 2.0,
    }
    page = report(timings=steps, deploy=[engine | {"float ORT": 1.0, "int8 ORT": 6.0, "int8 OpenVINO": 5.0}])
    assert "| Step: CMIM resnet18, 256 x 224 px | 10.0 | 25.0 (compiled) | 2.50x |" in page
    assert "| Packed: reactnet resnet18, 1 x 224 px | 2.00 | 5.00 (int8 OpenVINO) | 2.50x |" in page


def run(label, seed, table="CIFAR-100 test, resnet18_cifar", **metrics):
    command = f"python recipe.py --model resnet18_cifar --seed {seed}"
    row = {"table": table, "label": label, "seed": seed, "command": command, "metrics": metrics}
    return row | {"budget": "all training images, 400 epochs"}


def test_accuracy_stands_beside_the_papers_figure(report):
    linear = "CIFAR-10 test, resnet18_cifar, linear evaluation"
    page = report(
        accuracy=[
            run("irnet", 0, top1=10.0),
            *(run("irnet", seed, top1=top1) for seed, top1 in enumerate((60.0, 62.0, 64.0))),
            run("irnet + CMIM, defaults", 0, top1=65.0),
            run("irnet + distillation", 0, top1=66.0),
            run("SimSiam", 0, linear, float=90.0, w3a3=60.0),
            run("SSQL", 0, linear, float=89.5, w3a3=80.0),
        ]
    )
    assert "| irnet | 62.0 ± 2.0 | 64.5 | 0, 1, 2 |" in page
    assert "| irnet + CMIM, defaults | 65.0 | 71.2 | 0 |" in page
    assert "| irnet + distillation | 66.0 |  | 0 |" in page
    assert "| SSQL's gain | -0.5 | +20.0 |  |\n| Paper's gain, resnet18_cifar |  | +19.6 |  |" in page
    assert "No GPU timing is stored" in page
    not_run = page.partition("generated: not-run")[2]
    assert linear not in not_run
    assert "| float teacher; irnet + CMIM, teacher form as released;" in not_run


def test_stored_text_stays_text(report):
    label = "a|b <img src=x> *c*\n<!-- end -->\n```"
    page = report(accuracy=[run(label, 0, top1=50.0), run("other", 1, top1=1.0)])
    assert r"| a\|b \<img src=x\> \*c\* \<!-- end --\> \`\`\` | 50.0 |" in page
    assert "````sh\n# a|b" in page
    assert report() == page


def test_a_page_that_lost_a_marker_is_refused():
    with pytest.raises(ValueError, match="must mark each"):
        fill("<!-- generated: steps -->\n<!-- end -->\n", {"steps": "a", "kernels": "b"})
