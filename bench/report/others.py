"""The tables of `bench.counts`, `bench.loader` and `bench.deploy`."""

from bench.report.markdown import grouped, number, paragraphs, provenance, table, text
from bench.rows import Row, latest

STAMP = ("table", "hardware", "versions", "commit", "source", "date", "note")
SMOOTH = ("CMIM", "ReActNet")
NOTHING = "No measurement is stored."


def counted_steps(rows: list[Row]) -> dict[str, dict[str, Row]]:
    """By workload and contender, for the workloads that fastbin, eager and float all have."""
    cases = grouped(latest(rows, "case", "contender"), lambda row: row["case"])
    steps = {case: {row["contender"]: row for row in own} for case, own in cases.items()}
    return {case: own for case, own in steps.items() if own.keys() >= {"fastbin", "eager", "float"}}


def counts_part(rows: list[Row]) -> str:
    def three(counted: dict[str, Row], key: str, unit: float = 1) -> str:
        values = [counted[name][key] for name in ("fastbin", "eager", "float")]
        return " / ".join(f"{value:,}" if unit == 1 else number(value / unit) for value in values)

    def share(counted: dict[str, Row], key: str, other: str) -> str:
        return f"{counted['fastbin'][key] / counted[other][key]:.2f}"

    steps = counted_steps(rows)
    lines = [
        {
            "Workload": case,
            "Batch, px": f"{counted['fastbin']['batch']}, {counted['fastbin']['side']}",
            "Launches": three(counted, "launches"),
            "GB moved": three(counted, "bytes_moved", 1e9),
            "Moved, share of compiled": share(counted, "bytes_moved", "compiled") if "compiled" in counted else None,
            "GB saved for backward": three(counted, "bytes_saved", 1e9),
            "Saved, share of float": share(counted, "bytes_saved", "float"),
            "Peak, share of eager": share(counted, "peak_bytes", "eager"),
        }
        for case, counted in steps.items()
    ]
    used = [row for counted in steps.values() for row in counted.values()]
    picture = "![fastbin's counts as shares of the eager peer's](images/counts.png)"
    summary = f"{_goals_met(steps)} Counted with {provenance(used)}."
    return paragraphs(table(lines), text(summary), picture) if lines else NOTHING


def _goals_met(steps: dict[str, dict[str, Row]]) -> str:
    def meeting(key: str, other: str, goal: float, smooth_goal: float) -> str:
        met = [
            case
            for case, counted in steps.items()
            if counted["fastbin"][key] <= (smooth_goal if case.startswith(SMOOTH) else goal) * counted[other][key]
        ]
        return f"{len(met)} of {len(steps)}" + (f" ({', '.join(met)})" if met else "")

    saved, peak = meeting("bytes_saved", "float", 0.6, 0.75), meeting("peak_bytes", "eager", 0.5, 0.5)
    return f"The goal for saved bytes is met by {saved}, and that for the peak by {peak}."


def loader_part(rows: list[Row]) -> str:
    parts = []
    rows = latest(rows, "hardware", "table", "loader", "data", "files", "workers")
    for (hardware, kind), own in grouped(rows, lambda row: (row["hardware"], row["table"])).items():
        lines = [_throughput(row) if kind == "throughput" else _start_up(row) for row in own]
        parts += [table(lines), text(f"{hardware}; {provenance(own)}.")]
    return paragraphs(*parts) or NOTHING


def _throughput(row: Row) -> Row:
    return {
        "Loader": row["loader"],
        "Images": f"{row['data']}, {row['mean_file_kib']} KiB each",
        "Workers": row["workers"],
        "Images/s": f"{row['images_per_s']:,} ({row['range'][0]:,} to {row['range'][1]:,})",
        "Over timm": f"{row['against_timm']:.2f}x",
        "Workers' CPU ms an image": row["worker_cpu_ms_per_image"],
    }


def _start_up(row: Row) -> Row:
    return {
        "Listing a folder": row["loader"],
        "Files": f"{row['files']:,}",
        "CPU seconds": row["seconds"],
        "MiB kept": row["kept_mib"],
        "MiB at the peak": row["peak_mib"],
    }


def deploy_part(rows: list[Row]) -> str:
    """The rows name their own columns. Text and the batch size tell them apart."""
    parts = []
    for (title, hardware), own in grouped(rows, lambda row: (row["table"], row["hardware"])).items():
        keys = [key for row in own for key, value in row.items() if isinstance(value, str) and key not in STAMP]
        own = latest(own, "batch", *dict.fromkeys(keys))
        lines = [
            {
                key: number(value) if isinstance(value, float) else value
                for key, value in row.items()
                if key not in STAMP
            }
            for row in own
        ]
        notes = [text(note) for note in dict.fromkeys(row.get("note") for row in own) if note]
        parts += [
            f"**{text(title)}**",
            table(lines),
            " ".join([text(f"{hardware}; {provenance(own)}."), *notes]),
        ]
    return paragraphs(*parts) or NOTHING
