"""Every task of a run, most important first."""

from itertools import groupby

from bench.ceilings import ceiling_job
from bench.commands import recipe_job, script_job, tests_job, tool_job
from bench.micro.calls import call_cases
from bench.micro.case import tasks_of
from bench.micro.convolutions import convolution_cases, stem_cases
from bench.micro.critic import critic_cases
from bench.micro.matmuls import matmul_cases
from bench.micro.quantizers import activation_cases, weight_cases
from bench.steps import step_jobs
from bench.tasks import Job, Settings

CASES_IN_A_JOB = 6
HEADLINE_JOBS = 18  # those of the first six workloads


def plan(settings: Settings) -> list[Job]:
    steps, better_peers = step_jobs(settings)
    kernels = []
    for family in (activation_cases, critic_cases, matmul_cases, convolution_cases, stem_cases, weight_cases):
        for _, table in groupby(family(settings), lambda case: case.table):
            cases = list(table)
            starts = range(0, len(cases), CASES_IN_A_JOB)
            kernels += [tasks_of(cases[start : start + CASES_IN_A_JOB], "kernels", settings) for start in starts]
    interfaces = [
        tasks_of(call_cases(settings), "interfaces", settings),
        recipe_job(settings),
        tool_job(settings),
    ]
    if settings.on_gpu:
        first = [tests_job(settings), ceiling_job(settings), *steps[:HEADLINE_JOBS], *kernels]
        return [*first, *steps[HEADLINE_JOBS:], *interfaces, script_job(settings), *better_peers]
    # Nothing runs side by side on a CPU, so one process saves the imports.
    jobs = [ceiling_job(settings), *steps, *kernels, *interfaces, *better_peers]
    return [[task for job in jobs for task in job]]
