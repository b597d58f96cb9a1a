"""Remake the tables and plots in bench/ and the manual's headlines from the rows in bench/results."""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from bench.report.accuracy import accuracy_parts
from bench.report.comparisons import machines
from bench.report.headlines import accuracy_headline, speed_headline
from bench.report.markdown import fill
from bench.report.others import counts_part, deploy_part, loader_part
from bench.report.plots import plots
from bench.report.timings import timing_parts
from bench.rows import RESULTS, ROOT, merge_rows, read_rows


@dataclass(frozen=True)
class Config:
    add: tuple[Path, ...] = ()
    """Output folders of runs made elsewhere. Their rows join the stored ones first."""
    results: Path = RESULTS
    root: Path = ROOT
    """The folder that holds bench/ and docs/."""


def pages(results: Path, root: Path) -> dict[Path, str]:
    """Each page as it should be."""
    timings, counts, loader, deploy = (
        read_rows(results / f"{name}.jsonl") for name in ("timings", "counts", "loader", "deploy")
    )
    topics = {file.stem: read_rows(file) for file in sorted(results.glob("accuracy/*.jsonl"))}
    parts = {
        "bench/timings.md": timing_parts(machines(timings), counts)
        | {"counts": counts_part(counts), "loader": loader_part(loader), "deploy": deploy_part(deploy)},
        "bench/accuracy.md": accuracy_parts(topics),
        "docs/performance.md": {"speed": speed_headline(machines(timings), deploy)},
        "docs/results.md": {"accuracy": accuracy_headline([row for rows in topics.values() for row in rows])},
    }
    return {root / name: fill((root / name).read_text(encoding="utf-8"), own) for name, own in parts.items()}


def main(config: Config) -> None:
    for folder in config.add:
        files = [*folder.glob("*.jsonl"), *folder.glob("accuracy/*.jsonl")]
        if not files:
            raise ValueError(f"{folder} holds no rows.")
        for file in files:
            merge_rows(file, config.results / file.relative_to(folder))
    for path, page in pages(config.results, config.root).items():
        path.write_text(page, encoding="utf-8")
    timings, counts = (read_rows(config.results / f"{name}.jsonl") for name in ("timings", "counts"))
    (config.root / "bench" / "images").mkdir(exist_ok=True)
    for name, figure in plots(machines(timings), counts).items():
        figure.savefig(config.root / "bench" / "images" / name)


if __name__ == "__main__":
    try:
        main(tyro.cli(Config, description=__doc__))
    except ValueError as error:
        sys.exit(f"error: {error}")
