"""The part that runs on the head, where Ray's job server listens on loopback. It replies in lines of JSON.

The user's machine may have a later release than the head, so add to the replies and change none.
"""

import json
import shlex
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray.job_submission import JobDetails, JobSubmissionClient

from orchestrator.errors import UserError
from orchestrator.files import write_durably
from orchestrator.launch.download import finished_trials
from orchestrator.launch.remote_paths import (
    INPUTS,
    JOB_FILE,
    MARK,
    OUT,
    PROGRESS,
    STARTED,
    STUDIES,
    STUDY,
    RemoteFolder,
)

JOB_SERVER = "http://127.0.0.1:8265"
POLL_SECONDS = 1


def state(key: str) -> Iterator[dict[str, Any]]:
    """Reply with the fields of `steps.State`."""
    try:
        jobs, setup_key = _client().list_jobs(), _home(STARTED).read_text().strip()
    except OSError:  # Ray is not running, or launch did not start it.
        jobs, setup_key = [], None
    running = {
        job.submission_id or job.job_id: job.entrypoint for job in jobs if not job.status.is_terminal()
    }
    submitted = {
        file.parent.name: json.loads(file.read_text()) for file in _home(STUDIES).glob(f"*/{JOB_FILE}")
    }
    titles = {record["job"]: record["title"] for record in submitted.values()}
    own, out = submitted.get(key, {}), _home(RemoteFolder(key) / OUT)
    yield {
        "setup_key": setup_key,
        "out": str(out),
        "finished": sorted(finished_trials(out)),
        "upload": own.get("upload") if any(job.submission_id == own.get("job", "") for job in jobs) else None,
        "job": own.get("job", ""),
        "running": own.get("job") in running,
        "others_running": [titles.get(job, what) for job, what in running.items() if job != own.get("job")],
    }


def submit(key: str, upload: str, title: str) -> Iterator[str]:
    remote, job = RemoteFolder(key), f"{key}-{uuid.uuid4().hex[:8]}"
    sweep = [sys.executable, "-P", "-m", "orchestrator", "sweep", STUDY, "--address", "auto"]
    command = shlex.join([*sweep, "--out", str(_home(remote / OUT))])
    inputs, progress = (shlex.quote(str(_home(remote / name))) for name in (INPUTS, PROGRESS))
    _home(remote / PROGRESS).write_bytes(b"")
    record = {"key": key, "job": job, "upload": upload, "title": title}
    write_durably(_home(remote / JOB_FILE), json.dumps(record).encode(), b"\n")
    _client().submit_job(entrypoint=f"cd {inputs} && exec {command} >> {progress} 2>&1", submission_id=job)
    yield job


def follow(key: str, job: str, seen: int) -> Iterator[dict[str, Any]]:
    """The sweep's lines after the first `seen` bytes, then how it ended. Empty replies find out a lost listener."""
    client = _client()
    with _home(RemoteFolder(key) / PROGRESS).open("rb") as progress:
        while True:
            details = client.get_job_info(job)
            ended = details.status.is_terminal()
            progress.seek(seen)
            text = progress.read()
            text = text if ended else text[: text.rfind(b"\n") + 1]
            seen += len(text)
            reply = {"text": text.decode(errors="replace"), "seen": seen}
            yield reply | (_ending(details) if ended else {})
            if ended:
                return
            time.sleep(POLL_SECONDS)


def stop(job: str) -> Iterator[bool]:
    yield _client().stop_job(job)


def _ending(details: JobDetails) -> dict[str, Any]:
    status = 130 if details.status == "STOPPED" else details.driver_exit_code
    if status in (0, 1, 2, 130):
        return {"status": status}
    return {"status": 1, "problem": (details.message or "no reason given").splitlines()[0]}


def _client() -> JobSubmissionClient:
    return JobSubmissionClient(JOB_SERVER)


def _home(path: str) -> Path:
    return Path.home().resolve() / path


ACTIONS: dict[str, Callable[..., Iterator[Any]]] = {
    action.__name__: action for action in (state, submit, follow, stop)
}

if __name__ == "__main__":
    try:
        for answer in ACTIONS[sys.argv[1]](**json.loads(sys.argv[2])):
            print(MARK + json.dumps(answer), flush=True)
    except (OSError, RuntimeError, UserError) as error:  # The job client raises the first two.
        sys.exit(f"{error}\nIf Ray has stopped there, the same command starts it again and goes on.")
