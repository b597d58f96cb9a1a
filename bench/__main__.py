"""Time fastbin beside its peers, most important first, within a time budget.

On a GPU: the tests, whole steps, kernels and the rest. Without one: the CPU path, at small sizes.
Rows go to timings.jsonl in the output folder as they are measured. `python -m bench.report` makes the tables.
"""

import signal
import sys
import time
from dataclasses import replace

import tyro

from bench.plan import plan
from bench.rows import Row, cores, latest, read_rows, stamp
from bench.runner import LOG, Runner
from bench.tasks import Job, Settings


def resumed_rows(settings: Settings) -> list[Row]:
    """The rows of the folder's last run, if it can be carried on."""
    rows = read_rows(settings.output / "timings.jsonl")
    if not rows:
        sys.exit(f"error: {settings.output} holds no run to resume.")
    now = stamp() | {"size": settings.size, "precision": settings.precision}
    for key in ("hardware", "source", "versions", "size", "precision"):
        if rows[-1][key] != now[key]:
            sys.exit(f"error: the last run's {key} was {rows[-1][key]}, and is now {now[key]}. Start a new one.")
    return latest([row for row in rows if row["run"] == rows[-1]["run"]], "section", "case", "contender")


def chosen_jobs(settings: Settings, earlier: list[Row]) -> list[Job]:
    jobs = plan(settings)
    for word in settings.only:
        if not any(word.lower() in task.name.lower() for job in jobs for task in job):
            sys.exit(f"error: no task's name holds {word!r}. --list shows them.")
    done = {(row["section"], row["case"], row["contender"]) for row in earlier if "error" not in row}
    words = [word.lower() for word in (*settings.only, "ceilings/")] if settings.only else [""]
    jobs = [
        [
            task
            for task in job
            if any(word in task.name.lower() for word in words)
            and (task.section, task.case, task.contender) not in done
        ]
        for job in jobs
    ]
    return [job for job in jobs if job]


def main(settings: Settings) -> int:
    """The status is 1 if any task failed."""
    deadline = time.monotonic() + 60 * settings.minutes
    if not settings.minutes > 0 or (settings.parallel is not None and settings.parallel < 1):
        sys.exit("error: --minutes and --parallel must be above 0.")
    settings = replace(settings, output=settings.output.resolve())
    earlier = resumed_rows(settings) if settings.resume else []
    jobs = chosen_jobs(settings, earlier)
    if settings.list:
        print("\n".join(task.name for job in jobs for task in job))
        return 0
    on_gpu = settings.on_gpu
    notice = "" if on_gpu else " These are timings of the CPU's kernels, not of Triton's."
    print(f"{stamp()['hardware']}: {settings.size} sizes, {settings.precision}.{notice}", flush=True)
    run = earlier[0]["run"] if earlier else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    runner = Runner(plan, settings, run, settings.parallel or (max(cores() // 2, 1) if on_gpu else 1))
    missed = runner.run(jobs, deadline)

    failed = [row for row in runner.rows if "error" in row]
    print(f"\n{len(runner.rows) - len(failed)} measured, {len(failed)} failed, {len(missed)} not reached.")
    for row in failed[:20]:
        print(f"Failed: {row['section']}/{row['case']}/{row['contender']}: {row['error']}")
    if missed:
        print(f"--resume carries on from {missed[0].name}.")
    print(f"Rows: {settings.output / 'timings.jsonl'}. Tracebacks: {settings.output / LOG}.")
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are ended too
    try:
        sys.exit(main(tyro.cli(Settings, description=__doc__)))
    except KeyboardInterrupt:
        sys.exit(130)
