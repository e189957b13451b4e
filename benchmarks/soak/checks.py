"""What a finished run must have in common with its clean twin, and with its own past."""

import re
from collections import Counter
from pathlib import Path

from stepwell.records import views
from stepwell.records.checkpoints import Checkpoints
from stepwell.records.files import file_digest
from stepwell.records.journal import Journal


def outcome(journal: Journal) -> dict:
    """All that faults may not change. It can be stored as JSON."""
    last = Checkpoints(journal.folder).folder(journal.commits.last_number())
    return {
        "batches": [commit.batch_digest for commit in journal.commits],
        "fingerprints": [commit.fingerprint for commit in journal.commits],
        "validations": [[each.step, each.metrics.get("validation/accuracy")] for each in journal.validations],
        "last checkpoint": {file.name: file_digest(file) for file in last.glob("*.safetensors")},
        "exported weights": {file.name: file_digest(file) for file in journal.model.glob("*.safetensors")},
    }


def check_twin(twin: dict) -> list[str]:
    """With a twin that never changed, or stored nothing, any run would pass."""
    findings = [f"the twin has no {name}" for name, value in twin.items() if not value]
    if len(set(twin["fingerprints"])) < len(twin["fingerprints"]):
        findings.append("some of the twin's steps did not move the weights")
    return findings


def against_twin(journal: Journal, twin: dict) -> list[str]:
    status, findings = views.status(journal), []
    if status["state"] != "completed":
        findings.append(f"its state is {status['state']}: {status['message']}")
    if not status["exact"]:
        findings.append(f"inexact: {status['inexact_because']}")
    return findings + [f"differs from its twin: {name}" for name, own in outcome(journal).items() if own != twin[name]]


def against_its_past(first_seen: dict[Path, bytes], output: str) -> list[str]:
    """A record holds its time, so a step that was lost and done again has other bytes."""
    changed = [file for file, content in first_seen.items() if not file.exists() or file.read_bytes() != content]
    reported = Counter(re.findall(r"(?m)^step (\d+)/", output))
    return [
        *(f"lost or written again: {file}" for file in changed),
        *(f"step {step} was committed {count} times" for step, count in reported.items() if count > 1),
    ]


def in_mlflow(journal: Journal) -> list[str]:
    from mlflow import MlflowClient

    if not (link := journal.mlflow_links.last()):
        return ["it has no MLflow run"]
    client, findings = MlflowClient(link.address, link.address), []
    info = client.get_run(link.id).info
    # By its start, which is the run folder's: a second run may lack any tag.
    runs = client.search_runs([info.experiment_id], f"attributes.start_time = {info.start_time}")
    if len(runs) != 1 or len({each.id for each in journal.mlflow_links}) != 1:
        findings.append("it has more than one MLflow run")
    if info.status != "FINISHED":
        findings.append(f"its MLflow run is {info.status}")
    for name, series in (("train/loss", journal.commits), ("validation/accuracy", journal.validations)):
        points = sorted((point.step, point.value) for point in client.get_metric_history(link.id, name))
        if points != [(record.step, record.metrics[name]) for record in series]:
            findings.append(f"MLflow's {name} is not the journal's. Its steps: {[step for step, _ in points]}")
    return findings
