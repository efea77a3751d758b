"""What `--dry_run` prints."""

from __future__ import annotations

import shlex

from paceline._internal.core.settings import platforms
from paceline._internal.core.settings.launching import DRY_RUN
from paceline._internal.launch.job import Job

_MAY_HOLD_TOKENS = (platforms.TPU_ENV, platforms.ADDITIONAL_ARGS, platforms.COMMANDS)


def describe_job(job: Job) -> str:
    given = [each for each in job.settings.values() if each.is_given and each.setting is not DRY_RUN]
    width = max((len(each.setting.key) for each in given), default=0)
    lines = ["Settings:"]
    for each in given:
        value = "(hidden)" if each.setting in _MAY_HOLD_TOKENS else each.value
        lines.append(f"  {each.setting.key:<{width}}  {value}  ({each.source})")
    lines.append("Defaults:")
    lines += [
        f"  {each.setting.key}={each.value}"
        for each in job.settings.values()
        if not each.is_given and each.value not in (None, {}, [])
    ]
    lines += ["Environment:", *(f"  {name}={shlex.quote(value)}" for name, value in sorted(job.environment.items()))]
    lines += [f"Note: {note}" for note in job.notes]
    return "\n".join([*lines, f"Processes: {describe_layout(job)}", f"Command: {shlex.join(job.command)}"])


def describe_layout(job: Job) -> str:
    config = job.rendezvous
    if job.started_by:
        return f"started by {job.started_by}"
    if config.max_nodes == 1:
        return f"{job.processes} on this node"
    count = config.max_nodes if config.min_nodes == config.max_nodes else f"{config.min_nodes} to {config.max_nodes}"
    return f"{job.processes} on each of {count} nodes, with the rendezvous at {config}"
