"""A program that does one job at an upload's far end, and may be run again after a failure.

It is a process of its own because the libraries for S3 and MLflow draw from Python's random
numbers, which the trainer must find as it left them, and because a process can be given a deadline.
It imports nothing of weightsync's, and so starts without torch. Its job is JSON on its input.
"""

import concurrent.futures
import contextlib
import itertools
import json
import math
import os
import signal
import sys
from pathlib import Path
from typing import Any

Job = dict[str, Any]

RECORD = "weightsync.json"
REFUSED = 3  # its exit status, if another try would be no use
ANSWER = "weightsync: "  # begins the one line of its output that is its own
# These have no folders, and making one creates its bucket.
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss")


class Refusal(Exception):
    """A failure that another try would repeat."""


def _files_of(checkpoint: Path, record: dict[str, Any]) -> list[str]:
    """The record comes last, as it marks the checkpoint as complete."""
    stamps = record["files"].items()
    is_vital = {name: "tensors" in stamp or name.startswith("resume/") for name, stamp in stamps}
    return [name for name in is_vital if is_vital[name] or (checkpoint / name).exists()] + [RECORD]


def _checkpoint_of(job: Job) -> tuple[Path, dict[str, Any]]:
    checkpoint = Path(job["checkpoint"])
    return checkpoint, json.loads((checkpoint / RECORD).read_bytes())


def _open(job: Job) -> tuple[Any, str]:
    """The file system, and the URL's path in it."""
    import fsspec

    fsspec.config.conf.update(job["conf"])
    fsspec.register_implementation(*job["implementation"], clobber=True)
    system, root = fsspec.core.url_to_fs(job["url"])
    return system, root.rstrip("/")


def _entries_in(system: Any, folder: str) -> dict[str, bool]:
    """Whether each is a folder, by its name.

    Credentials that are limited to a prefix may list it, but may not ask for a file that is absent.
    """
    try:
        found = system.ls(folder, detail=True)
    except FileNotFoundError:
        return {}
    return {each["name"].rstrip("/").rpartition("/")[2]: each["type"] != "file" for each in found}


def _record_in(system: Any, folder: str) -> Any:
    """Its bytes, or None."""
    return system.cat_file(f"{folder}/{RECORD}") if RECORD in _entries_in(system, folder) else None


def check_bucket(job: Job) -> None:
    system, root = _open(job)
    bucket = root.partition("/")[0]
    try:
        system.info(bucket)
    except PermissionError:  # it exists, and the credentials reach only a part of it
        pass
    except FileNotFoundError:
        raise Refusal(f"there is no bucket {bucket}. Correct the URL, or create it") from None


def _must_stay(theirs: dict[str, Any], record: dict[str, Any], job: Job) -> bool:
    """Of a checkpoint that has the new one's name there. The local folder may not know it."""
    if theirs["run"] == record["run"]:
        is_same = all(theirs[key] == record[key] for key in ("step", "digest"))
        if theirs["restarts"] > record["restarts"]:
            return True
        if theirs["restarts"] == record["restarts"] or is_same:
            return False
    elif not job["overwrite"]:
        raise Refusal(
            "another run's checkpoint has that name there. Upload to another URL, or pass "
            "overwrite=True"
        )
    if job["overwrite"] and record["named"]:
        return False
    return (theirs["named"] and not theirs["past_step"]) or job["metric"] in theirs["metrics"]


def to_file_system(job: Job) -> str:
    """Returns the name that the checkpoint has there."""
    (checkpoint, record), (system, root) = _checkpoint_of(job), _open(job)
    names = _files_of(checkpoint, record)
    for version in itertools.count(1):
        there = checkpoint.name + (f"-v{version}" if version > 1 else "")
        home, theirs = f"{root}/{there}", None
        if (found := _record_in(system, home)) is None:
            break
        with contextlib.suppress(ValueError):  # a try that was cut off
            theirs = json.loads(found)
        if theirs and theirs["files"] == record["files"]:
            if theirs["run"] != record["run"] or theirs["restarts"] > record["restarts"]:
                return there
            names = [RECORD]
            break
        if not (theirs and _must_stay(theirs, record, job)):
            system.rm_file(f"{home}/{RECORD}")
            break
    for name in names[:-1]:
        if not job["is_object_store"]:
            system.makedirs(f"{home}/{name}".rpartition("/")[0], exist_ok=True)
        system.put_file(str(checkpoint / name), f"{home}/{name}")
        if system.size(f"{home}/{name}") != (checkpoint / name).stat().st_size:
            raise OSError(f"{name} has arrived with another size")
    text = (checkpoint / RECORD).read_bytes()
    if json.loads(text)["files"] != record["files"]:
        raise OSError("the checkpoint was replaced meanwhile")
    system.pipe_file(f"{home}/{RECORD}", text)
    return there


def fetch_records(job: Job) -> list[str]:
    """Copies each checkpoint's record into a folder of its name, within the folder `into`.

    If there are none, it returns the paths of the files that the URL has instead.
    """
    system, root = _open(job)
    entries = _entries_in(system, root)
    names = [name for name, is_folder in entries.items() if is_folder and name[:1] not in "."]
    if entries.get(RECORD) is False:  # the URL is one checkpoint's
        names = [""]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda name: _record_in(system, f"{root}/{name}".rstrip("/")), names))
    records = {name: text for name, text in zip(names, texts, strict=True) if text is not None}
    for name, text in records.items():
        Path(job["into"], name).mkdir(exist_ok=True)
        Path(job["into"], name, RECORD).write_bytes(text)
    if not entries and job["is_object_store"]:
        check_bucket(job)
    if not entries and job["kind"] == "to_hub":
        from huggingface_hub import HfApi

        HfApi().whoami()  # without a valid token, a private repository seems to be absent
    if records or not entries:
        return []
    return [path[len(root) + 1 :] for path in system.find(root, maxdepth=job["depth"])]


def fetch_files(job: Job) -> None:
    """A file that is absent there stays absent here, which the reader sees as damage."""
    system, root = _open(job)
    home = f"{root}/{job['name']}".rstrip("/")
    for name in job["files"]:
        target = Path(job["into"], name)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.name in _entries_in(system, f"{home}/{name}".rpartition("/")[0]):
            system.get_file(f"{home}/{name}", str(target))


def to_hub(job: Job) -> str:
    """A checkpoint is one commit, so it is whole or absent."""
    from huggingface_hub import CommitOperationAdd, HfApi

    checkpoint, record = _checkpoint_of(job)
    api, home = HfApi(), f"{job['within']}/{checkpoint.name}".lstrip("/")
    api.create_repo(job["repository"], private=True, exist_ok=True)
    names = _files_of(checkpoint, record)
    operations = [CommitOperationAdd(f"{home}/{name}", checkpoint / name) for name in names]
    api.create_commit(job["repository"], operations, commit_message=f"Step {record['step']}")
    return checkpoint.name


def to_mlflow(job: Job) -> None:
    """Registers a model version. Its files are logged to a run, unless MLflow can read a copy."""
    import mlflow
    from mlflow.store.artifact import artifact_repository_registry

    checkpoint, record = _checkpoint_of(job)
    client, model = mlflow.MlflowClient(*job["uris"]), job["model"]
    run = job["run"] or _own_run(client, model, record["run"])
    for metric, value in record["metrics"].items():
        client.log_metric(run, metric, value, step=record["step"])
    try:
        client.create_registered_model(model)
    except mlflow.MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    description = f"Step {record['step']}, version {record['version_id']}"
    if _has_version(client, model, description):
        return
    schemes = artifact_repository_registry.get_registered_artifact_repositories()
    source = next((url for url in job["copies"] if url.partition("://")[0] in schemes), None)
    if source is None:
        for name in _files_of(checkpoint, record):
            within = Path("checkpoints", checkpoint.name, name).parent
            client.log_artifact(run, str(checkpoint / name), str(within))
        source = f"{client.get_run(run).info.artifact_uri}/checkpoints/{checkpoint.name}"
    tags = {"version_id": record["version_id"], "step": str(record["step"])}
    client.create_model_version(model, source, run, tags, description=description)


def _has_version(client: Any, model: str, description: str) -> bool:
    """Unity Catalog searches by the name alone, and its results have no tags."""
    query, token = f'name = "{model}"' if "'" in model else f"name = '{model}'", None
    while True:
        page = client.search_model_versions(query, page_token=token)
        if any(each.description == description for each in page):
            return True
        if not (token := page.token):
            return False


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
    signal.alarm(math.ceil(job["patience"]) + 1)  # the trainer may die, and no longer end it
    kinds = (check_bucket, to_file_system, to_hub, to_mlflow, fetch_records, fetch_files)
    try:
        print(ANSWER + json.dumps({each.__name__: each for each in kinds}[job["task"]](job)))
    except Refusal as error:
        print(f"{ANSWER}{error}")
        sys.exit(REFUSED)
    except Exception as error:  # each library has exceptions of its own
        print(ANSWER + " ".join(f"{type(error).__name__}: {error}".split()))
        sys.exit(1)


if __name__ == "__main__":
    main()
