"""A program that uploads one checkpoint, and may be run again after a failure.

It is a process of its own because the libraries for S3 and MLflow draw from Python's random
numbers, which the trainer must find as it left them, and because a process can be given a deadline.
It imports nothing of weightsync's, and so starts without torch. Its job is JSON on its input.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

RECORD = "weightsync.json"
REFUSED = 3  # its exit status, if another try would be no use
ANSWER = "weightsync: "  # begins the one line of its output that is its own


def _files_of(checkpoint: Path, record: dict[str, Any]) -> list[str]:
    """The record comes last, as it marks the checkpoint as complete."""
    stamps = record["files"].items()
    is_vital = {name: "tensors" in stamp or name.startswith("resume/") for name, stamp in stamps}
    return [name for name in is_vital if is_vital[name] or (checkpoint / name).exists()] + [RECORD]


def to_file_system(checkpoint: Path, record: dict[str, Any], job: dict[str, Any]) -> None:
    import fsspec

    fsspec.config.conf.update(job["conf"])
    fsspec.register_implementation(*job["implementation"], clobber=True)
    system, root = fsspec.core.url_to_fs(job["url"])
    home, names = f"{root.rstrip('/')}/{checkpoint.name}", _files_of(checkpoint, record)
    if system.exists(f"{home}/{RECORD}"):
        try:
            theirs = json.loads(system.cat_file(f"{home}/{RECORD}"))
        except ValueError:  # a try that was cut off
            theirs = {"run": record["run"]}
        if theirs.get("files") == record["files"]:
            if theirs.get("run") != record["run"]:
                return
            names = [RECORD]
        elif theirs.get("run") == record["run"] or job["overwrite"]:
            system.rm_file(f"{home}/{RECORD}")
        else:
            print(f"{ANSWER}another run's checkpoint has that name there")
            sys.exit(REFUSED)
    for name in names[:-1]:
        system.makedirs(f"{home}/{name}".rpartition("/")[0], exist_ok=True)
        system.put_file(str(checkpoint / name), f"{home}/{name}")
        if system.size(f"{home}/{name}") != (checkpoint / name).stat().st_size:
            raise OSError(f"{name} has arrived with another size")
    text = (checkpoint / RECORD).read_bytes()
    if json.loads(text)["files"] != record["files"]:
        raise OSError("the checkpoint was replaced meanwhile")
    system.pipe_file(f"{home}/{RECORD}", text)


def to_hub(checkpoint: Path, record: dict[str, Any], job: dict[str, Any]) -> None:
    """A checkpoint is one commit, so it is whole or absent."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api, home = HfApi(), f"{job['within']}/{checkpoint.name}".lstrip("/")
    api.create_repo(job["repository"], private=True, exist_ok=True)
    names = _files_of(checkpoint, record)
    operations = [CommitOperationAdd(f"{home}/{name}", checkpoint / name) for name in names]
    api.create_commit(job["repository"], operations, commit_message=f"Step {record['step']}")


def to_mlflow(checkpoint: Path, record: dict[str, Any], job: dict[str, Any]) -> None:
    """Registers a model version. Its files are logged to a run, unless they lie at a source."""
    import mlflow

    client, model = mlflow.MlflowClient(*job["uris"]), job["model"]
    run = job["run"] or _own_run(client, model, record["run"])
    for metric, value in record["metrics"].items():
        client.log_metric(run, metric, value, step=record["step"])
    try:
        client.create_registered_model(model)
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    query = f"run_id = '{run}' and tags.version_id = '{record['version_id']}'"
    if any(each.name == model for each in client.search_model_versions(query)):
        return
    source = job["source"]
    if source is None:
        for name in _files_of(checkpoint, record):
            within = Path("checkpoints", checkpoint.name, name).parent
            client.log_artifact(run, str(checkpoint / name), str(within))
        source = f"{client.get_run(run).info.artifact_uri}/checkpoints"
    tags = {"version_id": record["version_id"], "step": str(record["step"])}
    client.create_model_version(model, f"{source}/{checkpoint.name}", run, tags)


def _own_run(client: Any, model: str, ours: str) -> Any:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    if runs := client.search_runs([experiment], f"tags.weightsync_run = '{ours}'"):
        return runs[0].info.run_id
    run = client.create_run(experiment, tags={"weightsync_run": ours}, run_name=model).info.run_id
    client.set_terminated(run)
    return run


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    checkpoint = Path(job["checkpoint"])
    try:
        send = {"files": to_file_system, "hub": to_hub, "mlflow": to_mlflow}[job["kind"]]
        send(checkpoint, json.loads((checkpoint / RECORD).read_bytes()), job)
    except Exception as error:  # each library has exceptions of its own
        print(ANSWER + " ".join(f"{type(error).__name__}: {error}".split()))
        sys.exit(1)


if __name__ == "__main__":
    main()
