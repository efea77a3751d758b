"""Following a job to its end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from paceline._internal.launch.sagemaker.client import Aws, ServiceError, attempt

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
_SECONDS_BETWEEN_POLLS = 5.0
_FAILED_POLLS_ALLOWED = 20
_ENDED = ("Completed", "Failed", "Stopped")


class Logs:
    """Prints each line of each instance once."""

    def __init__(self, aws: Aws, job_name: str, is_labelled: bool) -> None:
        self._aws, self._prefix, self._is_labelled = aws, f"{job_name}/", is_labelled
        self._tokens: dict[str, str] = {}

    def print_new_lines(self) -> None:
        try:
            with attempt("read the job's log"):
                pages = self._aws.client("logs").get_paginator("describe_log_streams")
                for page in pages.paginate(logGroupName=LOG_GROUP, logStreamNamePrefix=self._prefix):
                    for stream in page["logStreams"]:
                        self._show_stream(stream["logStreamName"])
        except ServiceError as error:
            if error.code != "ResourceNotFoundException":  # An account's first job makes the group when it starts.
                raise

    def _show_stream(self, stream: str) -> None:
        label = f"[{stream.removeprefix(self._prefix).rpartition('-')[0]}] " * self._is_labelled
        while True:
            token = self._tokens.get(stream)
            page = self._aws.client("logs").get_log_events(
                logGroupName=LOG_GROUP,
                logStreamName=stream,
                startFromHead=True,
                **{"nextToken": token} if token else {},
            )
            for event in page["events"]:
                print(label + event["message"], flush=True)
            self._tokens[stream] = page["nextForwardToken"]
            if self._tokens[stream] == token:  # An empty page is not the end; only an unchanged token is.
                return


def follow(aws: Aws, name: str, instances: int, tell: Callable[[str], None]) -> dict[str, Any]:
    """Show the status and the log until the job has ended, and return its description."""
    logs: Logs | None = Logs(aws, name, is_labelled=instances > 1)
    shown, failures, has_ended = None, 0, False
    while True:
        try:
            with attempt("read the job's status"):
                job: dict[str, Any] = aws.client("sagemaker").describe_training_job(TrainingJobName=name)
            failures = 0
        except ServiceError as error:
            failures += 1
            if not error.is_transient or failures > _FAILED_POLLS_ALLOWED:
                raise
            if failures == 1:
                tell(f"{error} Still following the job.")
            time.sleep(min(60, _SECONDS_BETWEEN_POLLS * failures))
            continue
        if (status := _status(job)) != shown:
            tell(shown := status)
        try:
            if logs is not None:
                logs.print_new_lines()
        except ServiceError as error:
            if has_ended or not error.is_transient:
                tell(f"{error} The rest of the log is in CloudWatch, in {LOG_GROUP}.")
                logs = None
        if has_ended:
            return job
        has_ended = job["TrainingJobStatus"] in _ENDED  # One more poll: the last lines arrive late.
        time.sleep(_SECONDS_BETWEEN_POLLS)


def _status(job: dict[str, Any]) -> str:
    latest = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage")
    return ": ".join(filter(None, (job.get("SecondaryStatus") or job["TrainingJobStatus"], latest)))
