"""A program that runs one task on remote storage. It is safe to run again after a failure.

It runs in its own process for two reasons. The libraries for S3 and MLflow draw from Python's
random number generator, whose state the trainer depends on. And a process can be killed on a
timeout. It reads its job as JSON from standard input.
"""

import collections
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

from weightsync._remote import file_systems
from weightsync._remote.file_systems import Job, PermanentError, entries_in, open_url

METADATA_FILE = "weightsync.json"
PERMANENT_FAILURE = 3  # the exit status if a retry would fail too
ANSWER = "weightsync: "  # marks the result line among the libraries' output


def _files_of(checkpoint: Path, metadata: dict[str, Any]) -> list[str]:
    """Lists the files to upload. The metadata is last, as it marks the checkpoint as complete."""
    checksums = metadata["files"].items()
    is_vital = {
        name: "tensors" in checksum or name.startswith("resume/") for name, checksum in checksums
    }
    return [name for name in is_vital if is_vital[name] or (checkpoint / name).exists()] + [
        METADATA_FILE
    ]


def _checkpoint_of(job: Job) -> tuple[Path, dict[str, Any]]:
    checkpoint = Path(job["checkpoint"])
    return checkpoint, json.loads((checkpoint / METADATA_FILE).read_bytes())


def _metadata_in(system: Any, folder: str) -> Any:
    """Returns the bytes of the folder's weightsync.json, or None."""
    return (
        system.cat_file(f"{folder}/{METADATA_FILE}")
        if METADATA_FILE in entries_in(system, folder)
        else None
    )


def check_bucket(job: Job) -> None:
    file_systems.require_bucket(*open_url(job))


def _must_stay(theirs: dict[str, Any], metadata: dict[str, Any], job: Job) -> bool:
    """Whether the remote checkpoint `theirs`, which has the new one's name, must be kept.

    The local folder may no longer have that checkpoint, so the rules are applied again here.
    """
    if theirs["run"] == metadata["run"]:
        is_same = all(theirs[key] == metadata[key] for key in ("step", "digest"))
        if theirs["restarts"] > metadata["restarts"]:
            return True
        if theirs["restarts"] == metadata["restarts"] or is_same:
            return False
    elif not job["overwrite"]:
        raise PermanentError(
            "another run's checkpoint has that name there. Upload to another URL, or pass "
            "overwrite=True"
        )
    if job["overwrite"] and metadata["named"]:
        return False
    return (theirs["named"] and not theirs["past_step"]) or job["metric"] in theirs["metrics"]


def to_file_system(job: Job) -> str:
    """Uploads a checkpoint through fsspec, and returns its name at the destination.

    1. Find a name. If another checkpoint has it and must be kept, try NAME-v2, and so on. If the
       same files are already there, at most the metadata is uploaded.
    2. Delete the metadata of a checkpoint that is replaced, so that it counts as incomplete.
    3. Upload the files, and then the metadata.
    """
    (checkpoint, metadata), (system, root) = _checkpoint_of(job), open_url(job)
    names = _files_of(checkpoint, metadata)
    for version in itertools.count(1):
        remote_name = checkpoint.name + (f"-v{version}" if version > 1 else "")
        home, theirs = f"{root}/{remote_name}", None
        if (found := _metadata_in(system, home)) is None:
            break
        with contextlib.suppress(ValueError):  # an interrupted upload left partial JSON
            theirs = json.loads(found)
        if theirs and theirs["files"] == metadata["files"]:
            if theirs["run"] != metadata["run"] or theirs["restarts"] > metadata["restarts"]:
                return remote_name
            names = [METADATA_FILE]
            break
        if not (theirs and _must_stay(theirs, metadata, job)):
            system.rm_file(f"{home}/{METADATA_FILE}")
            break
    for name in names[:-1]:
        if not job["is_object_store"]:
            system.makedirs(f"{home}/{name}".rpartition("/")[0], exist_ok=True)
        system.put_file(str(checkpoint / name), f"{home}/{name}")
        if system.size(f"{home}/{name}") != (checkpoint / name).stat().st_size:
            raise OSError(f"{name} has arrived with another size")
    text = (checkpoint / METADATA_FILE).read_bytes()
    if json.loads(text)["files"] != metadata["files"]:
        raise OSError("the checkpoint was replaced meanwhile")
    system.pipe_file(f"{home}/{METADATA_FILE}", text)
    return remote_name


def fetch_records(job: Job) -> list[str]:
    """Downloads each checkpoint's weightsync.json to job["into"]/NAME/.

    If the URL has no checkpoints, returns the paths of the files that it does have.
    """
    system, root = open_url(job)
    entries = entries_in(system, root)
    names = [name for name, is_folder in entries.items() if is_folder and name[:1] not in "."]
    if entries.get(METADATA_FILE) is False:  # the URL names a single checkpoint
        names = [""]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        texts = list(
            pool.map(lambda name: _metadata_in(system, f"{root}/{name}".rstrip("/")), names)
        )
    all_metadata = {name: text for name, text in zip(names, texts, strict=True) if text is not None}
    for name, text in all_metadata.items():
        Path(job["into"], name).mkdir(exist_ok=True)
        Path(job["into"], name, METADATA_FILE).write_bytes(text)
    if not entries and job["is_object_store"]:
        check_bucket(job)
    if not entries and job["kind"] == "to_hub":
        from huggingface_hub import HfApi

        HfApi().whoami()  # without a valid token, a private repository seems to be absent
    if all_metadata or not entries:
        return []
    return [path[len(root) + 1 :] for path in system.find(root, maxdepth=job["depth"])]


def to_hub(job: Job) -> str:
    """Uploads a checkpoint to the Hub in one commit, so it is either complete or absent."""
    from huggingface_hub import CommitOperationAdd, HfApi

    checkpoint, metadata = _checkpoint_of(job)
    api, home = HfApi(), f"{job['within']}/{checkpoint.name}".lstrip("/")
    api.create_repo(job["repository"], private=not job["public"], exist_ok=True)
    names = _files_of(checkpoint, metadata)
    operations = [CommitOperationAdd(f"{home}/{name}", checkpoint / name) for name in names]
    api.create_commit(job["repository"], operations, commit_message=_message_for(job, metadata))
    return checkpoint.name


def _message_for(job: Job, metadata: dict[str, Any]) -> str:
    """A field that the checkpoint lacks reads as nan, as that must not fail an upload."""
    fields = collections.defaultdict(lambda: math.nan, metadata["metrics"], step=metadata["step"])
    if (epoch := metadata.get("epoch")) is not None:
        fields["epoch"] = int(epoch) if epoch == int(epoch) else epoch
    try:
        return str(job["commit_message"].format_map(fields))
    except ValueError:  # the epoch has a format for whole numbers
        return f"Step {metadata['step']}"


def to_mlflow(job: Job) -> None:
    """Registers a model version. Logs its files to a run, unless MLflow can read another upload."""
    import mlflow
    from mlflow.store.artifact import artifact_repository_registry

    checkpoint, metadata = _checkpoint_of(job)
    client, model = mlflow.MlflowClient(*job["uris"]), job["model"]
    run = job["run"] or _own_run(client, model, metadata["run"])
    for metric, value in metadata["metrics"].items():
        client.log_metric(run, metric, value, step=metadata["step"])
    try:
        client.create_registered_model(model)
    except mlflow.MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    description = f"Step {metadata['step']}, version {metadata['version_id']}"
    if _has_version(client, model, description):
        return
    schemes = artifact_repository_registry.get_registered_artifact_repositories()
    source = next((url for url in job["copies"] if url.partition("://")[0] in schemes), None)
    if source is None:
        for name in _files_of(checkpoint, metadata):
            within = Path("checkpoints", checkpoint.name, name).parent
            client.log_artifact(run, str(checkpoint / name), str(within))
        source = f"{client.get_run(run).info.artifact_uri}/checkpoints/{checkpoint.name}"
    tags = {"version_id": metadata["version_id"], "step": str(metadata["step"])}
    client.create_model_version(model, source, run, tags, description=description)


def _has_version(client: Any, model: str, description: str) -> bool:
    """Looks for the description, as Unity Catalog searches only by name and returns no tags."""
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
    # Exit after the timeout even if the trainer has died and cannot kill this process.
    signal.alarm(math.ceil(job["timeout"]) + 1)
    kinds = (check_bucket, to_file_system, to_hub, to_mlflow, fetch_records)
    try:
        print(ANSWER + json.dumps({each.__name__: each for each in kinds}[job["task"]](job)))
    except Exception as error:  # each library has exceptions of its own
        print(ANSWER + file_systems.describe(error))
        sys.exit(PERMANENT_FAILURE if isinstance(error, PermanentError) else 1)


if __name__ == "__main__":
    main()
