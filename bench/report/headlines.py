"""The manual's one table of speed and one of accuracy."""

from bench.report.accuracy import spread
from bench.report.comparisons import Machine, fastest
from bench.report.markdown import grouped, number, paragraphs, provenance, table, text
from bench.report.others import NOTHING
from bench.report.published import place_of, published_top1
from bench.rows import Row, latest

STEPS = (
    "CMIM resnet20_cifar",
    "CMIM resnet18",
    "BBG resnet34",
    "W4A4 resnet50",
    "W4A4 mobilenetv3_large_100",
    "W4A4 vit_small_patch16_224",
)
ENGINE_TABLE = "The packed engine on a CPU, in ms"
ENGINES = (
    ("resnet18", "reactnet"),
    ("reactnet_a", "reactnet"),
    ("resnet50", "w8a8"),
    ("mobilenetv3_large_100", "w8a8"),
)
RUNS = {
    "CIFAR-10 test, resnet20_cifar": ("irnet",),
    "CIFAR-10 held out, resnet20_cifar": (
        "irnet", "irnet + CMIM, weight 0.1", "irnet + distillation", "irnet + CMIM, teacher form + distillation", "bbg",
        "best_cifar",
    ),
}  # fmt: skip


def _line(job: str, hardware: str, ours: float, peer: str, theirs: float) -> Row:
    times = {"fastbin, ms": number(ours), "Best peer, ms": f"{number(theirs)} ({peer})"}
    return {"Job": job, "Machine": hardware, **times, "Speed-up": f"{theirs / ours:.2f}x"}


def speed_headline(machines: list[Machine], deployments: list[Row]) -> str:
    lines, used = [], []
    for machine in machines:
        for found in machine.section("steps"):
            peer = fastest([*found.peers.values()])
            if found.case in STEPS and found.ours and peer and found.speed_up(peer):
                job = f"Step: {found.case}, {found.ours['batch']} x {found.ours['side']} px"
                lines.append(
                    _line(job, machine.hardware, found.ours["median_ms"], peer["contender"], peer["median_ms"])
                )
                used.append(found.ours)
    for row in latest(
        [row for row in deployments if row["table"] == ENGINE_TABLE], "hardware", "model", "scheme", "pixels", "batch"
    ):
        peers = {name: ms for name, ms in row.items() if name.startswith("int8") and isinstance(ms, float)}
        if (row["model"], row["scheme"]) in ENGINES and row["batch"] == 1 and peers:
            best = min(peers, key=peers.__getitem__)
            job = f"Packed: {row['scheme']} {row['model']}, 1 x {row['pixels']} px"
            lines.append(_line(job, row["hardware"], row["packed"], best, peers[best]))
            used.append(row)
    if not lines:
        return NOTHING
    if len(hardware := {line["Machine"] for line in lines}) > 1:
        return paragraphs(table(lines), text(f"Measured with {provenance(used)}."))
    return paragraphs(
        table([line | {"Machine": None} for line in lines]), text(f"{hardware.pop()}; {provenance(used)}.")
    )


def accuracy_headline(rows: list[Row]) -> str:
    """Each chosen run at the budget at which it scored best."""
    lines = []
    rows = latest(rows, "table", "label", "seed", "budget", "hardware")
    for title, labels in RUNS.items():
        for label in labels:
            own = [row for row in rows if (row["table"], row["label"]) == (title, label)]
            budgets = grouped(own, lambda row: row["budget"])
            if budgets:
                runs = max(budgets.values(), key=lambda runs: runs[0]["metrics"]["top1"])
                lines.append(
                    {"Data and model": title, "Run": label, "Budget": runs[0]["budget"], "Seeds": len(runs)}
                    | {"Top-1": spread([run["metrics"]["top1"] for run in runs])}
                    | {
                        "Paper, full length": published_top1(place_of(title, runs[0]["command"]), label)
                        if " test" in title
                        else None
                    }
                )
    return table(lines) if lines else NOTHING
