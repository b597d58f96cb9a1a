"""The tables of bench/accuracy.md."""

import re
import statistics
from collections.abc import Iterator

from bench.report.markdown import code_block, grouped, number, paragraphs, table, text
from bench.report.published import SSQL_GAINS, TOP1, place_of, published_top1
from bench.reproduce.experiments import TABLES
from bench.rows import Row, latest

Line = dict[str, object]


def accuracy_parts(topics: dict[str, list[Row]]) -> dict[str, str]:
    """`topics` holds the rows of each file."""
    rows = latest([row for rows in topics.values() for row in rows], "table", "label", "seed", "budget", "hardware")
    by_title = grouped(sorted(rows, key=_place_in_list), lambda row: row["table"])
    tables = [_table(title, own) for title, own in by_title.items()]
    return {
        "runs": paragraphs(*tables) or "No run is stored.",
        "not-run": _not_run(rows),
        "published": _published(),
    }


def _place_in_list(row: Row) -> tuple[int, int]:
    """The ranked tables come first, with their runs in the list's order."""
    for place, experiment in enumerate(TABLES):
        if experiment.title == row["table"]:
            return place, [*experiment.runs, row["label"]].index(row["label"])
    return len(TABLES) + (not row["table"].startswith("CIFAR")), 0


def spread(values: list[float]) -> str:
    """The mean, and over several seeds the standard deviation."""
    mean = statistics.mean(values)
    if all(isinstance(value, int) for value in values) and len(set(values)) == 1:
        return f"{values[0]:,}"
    digits = 3 if 0 < abs(mean) < 1 else 2 if 0 < abs(mean) < 10 else 1
    return f"{mean:.{digits}f}" + (f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else "")


def _metrics(runs: list[Row]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for run in runs:
        for name, value in run["metrics"].items():
            values.setdefault(name, []).extend([] if value is None else [value])
    return {name: found for name, found in values.items() if found}


def _table(title: str, rows: list[Row]) -> str:
    settings = grouped(rows, lambda row: (row["budget"], row["hardware"]))
    shared = len(settings) == 1
    lines: list[Line] = []
    commands: dict[str, list[str]] = {}
    for (budget, hardware), own in settings.items():
        by_label = grouped(own, lambda row: row["label"])
        setting = {} if shared else {"Budget": budget, "Hardware": hardware}
        place = place_of(title, own[0]["command"])
        for label, runs in by_label.items():
            metrics, seconds = _metrics(runs), [run["seconds"] for run in runs if run.get("seconds")]
            lines.append(
                {"Run": label}
                | {name: spread(values) for name, values in metrics.items()}
                | {"Paper's top1": published_top1(place, label) if "top1" in metrics else None}
                | {"Seeds": ", ".join(str(run["seed"]) for run in runs if run["seed"] is not None) or None}
                | {"Seconds": number(statistics.mean(seconds)) if seconds else None}
                | setting
            )
            commands.setdefault(runs[0]["command"], []).append(label)
        if {"SSQL", "SimSiam"} <= by_label.keys():
            lines += _gains(_metrics(by_label["SSQL"]), _metrics(by_label["SimSiam"]), place, setting)
    method = f"Budget: {text(rows[0]['budget'])}. Hardware: {text(rows[0]['hardware'])}." if shared else ""
    sentences = (sentence for row in rows for sentence in re.split(r"(?<=\.) (?=[A-Z])", row.get("note") or ""))
    notes = [text(sentence) for sentence in dict.fromkeys(sentences)]
    details = f"<details><summary>Commands</summary>\n\n{code_block(_script(commands))}\n\n</details>"
    return paragraphs(f"### {text(title)}", table(lines), " ".join(filter(None, [method, *notes])), details)


def _script(commands: dict[str, list[str]]) -> Iterator[str]:
    """Each command once, under the labels of its rows."""
    for command, labels in commands.items():
        if len(commands) > 1:
            yield f"# {'; '.join(dict.fromkeys(labels))}"
        yield from command.split(" && ")


def _gains(
    ssql: dict[str, list[float]], plain: dict[str, list[float]], place: tuple[str, str], setting: Row
) -> list[Line]:
    gains = {name: statistics.mean(ssql[name]) - statistics.mean(plain[name]) for name in ssql if name in plain}
    # A smaller net on the same data stands beside the paper's nearest one.
    nearest = next(
        (known for known in sorted(SSQL_GAINS, key=lambda known: known != place) if known[0] == place[0]),
        None,
    )
    lines: list[Line] = [{"Run": "SSQL's gain"} | {name: f"{gain:+z.1f}" for name, gain in gains.items()} | setting]
    if nearest:
        paper = {name: f"{gain:+.1f}" for name, gain in SSQL_GAINS[nearest].items() if name in gains}
        lines += [{"Run": f"Paper's gain, {nearest[1]}", **paper}] if paper else []
    return lines


def _not_run(rows: list[Row]) -> str:
    done = {(row["table"], row["label"], row["budget"]) for row in rows}
    lines = []
    for experiment in TABLES:
        budget = experiment.budget("full")
        missing = [label for label in experiment.runs if (experiment.title, label, budget) not in done]
        if missing:
            left = "all" if len(missing) == len(experiment.runs) else "; ".join(missing)
            lines.append(
                {
                    "Rank": experiment.rank,
                    "Table": experiment.title,
                    "Budget": budget,
                    "Runs": len(experiment.runs),
                    "Not run": left,
                }
            )
    return table(lines) if lines else "Every run of the list is stored at full size."


def _published() -> str:
    top1 = [{"Data": data, "Model": model, **figures} for (data, model), figures in TOP1.items()]
    gains = [
        {"SSQL's gain over SimSiam": data, "Model": model} | {name: f"{gain:+.1f}" for name, gain in figures.items()}
        for (data, model), figures in SSQL_GAINS.items()
    ]
    order = ("SSQL's gain over SimSiam", "Model", "float", "w4a4", "w3a3", "w2a4")
    return paragraphs(table(top1), table([{name: line.get(name) for name in order} for line in gains]))
