"""Which stored timings may be compared: those of one case, in one run, on one machine."""

from dataclasses import dataclass

from bench.report.markdown import grouped
from bench.rows import Row, latest

OURS = "fastbin"
# Low-bit nets are chaotic, and bf16 moves a few codes, so first losses agree only roughly. The tests
# compare the same steps in float64.
LOSS_TOLERANCE = 0.05


@dataclass(frozen=True)
class Comparison:
    section: str
    case: str
    rows: dict[str, Row]
    """By contender, failures included."""
    ceilings: Row | None

    @property
    def measured(self) -> dict[str, Row]:
        return {name: row for name, row in self.rows.items() if "error" not in row}

    @property
    def ours(self) -> Row | None:
        return self.measured.get(OURS)

    @property
    def peers(self) -> dict[str, Row]:
        """Those that compute the same function."""
        return {name: row for name, row in self.measured.items() if not name.startswith((OURS, "float"))}

    @property
    def disagreeing(self) -> list[str]:
        own = (self.ours or {}).get("first_loss")
        if own is None:
            return []
        allowed = LOSS_TOLERANCE * max(abs(own), 1)
        return [name for name, row in self.peers.items() if abs(row["first_loss"] - own) > allowed]

    def speed_up(self, peer: Row | None, contender: str = OURS) -> float | None:
        own = self.measured.get(contender)
        return None if own is None or peer is None or self.disagreeing else peer["median_ms"] / own["median_ms"]

    def floor_ms(self, work: Row) -> float | None:
        """The longer of the times that the bytes and the operations take at the measured ceilings."""
        if self.ceilings is None or "bytes" not in work:
            return None
        float_rate = self.ceilings["float_operations_per_s"]
        integer_rate = max(self.ceilings["integer_operations_per_s"], float_rate)
        computing = work["float_operations"] / float_rate + work["integer_operations"] / integer_rate
        return 1000 * max(work["bytes"] / self.ceilings["bytes_per_s"], computing)


def fastest(rows: list[Row]) -> Row | None:
    return min(rows, key=lambda row: row["median_ms"], default=None)


@dataclass(frozen=True)
class Machine:
    hardware: str
    size: str
    precision: str
    comparisons: list[Comparison]

    @property
    def has_gpu(self) -> bool:
        return not self.hardware.endswith("no GPU")

    def section(self, name: str) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.section == name]


def machines(rows: list[Row]) -> list[Machine]:
    """GPUs first. Each case is taken from the last run in which fastbin and a peer both had their turn."""
    found = []
    timed = [row for row in rows if row["size"] != "toy"]
    for key, own in grouped(timed, lambda row: (row["hardware"], row["size"], row["precision"])).items():
        ceilings = {row["run"]: row for row in own if row["section"] == "ceilings" and "error" not in row}
        comparisons = []
        for (section, case), history in grouped(own, lambda row: (row["section"], row["case"])).items():
            runs = [
                {row["contender"]: row for row in latest(run, "contender")}
                for _, run in sorted(grouped(history, lambda row: row["run"]).items())
            ]
            chosen = ([run for run in runs if OURS in run and len(run) > 1] or runs)[-1]
            run = next(iter(chosen.values()))["run"]
            comparisons.append(Comparison(section, case, chosen, ceilings.get(run)))
        found.append(Machine(*key, comparisons))
    return sorted(found, key=lambda machine: not machine.has_gpu)
