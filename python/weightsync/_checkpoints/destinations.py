"""The places that checkpoints are uploaded to. Each call may be repeated after a failure."""

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from weightsync._errors import CheckpointError, Error

_RECORD = "weightsync.json"


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error(f"{error}. Install weightsync with its [{extra}] extra") from error


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


def _files_of(checkpoint: Path, record: dict[str, Any]) -> list[str]:
    """The record comes last, as it marks the checkpoint as complete."""
    stamps = record["files"].items()
    is_vital = {name: "tensors" in stamp or name.startswith("resume/") for name, stamp in stamps}
    return [name for name in is_vital if is_vital[name] or (checkpoint / name).exists()] + [_RECORD]


class FileSystem:
    def __init__(self, url: str, overwrite: bool) -> None:
        self.url, self._overwrites = without_secrets(url).rstrip("/"), overwrite
        try:
            self._system, self._root = _library("fsspec.core", "s3").url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise Error(f"cannot upload to {self.url}: {error}") from error

    def holds(self, folder: Path) -> bool:
        return "file" in self._system.protocol and Path(self._root).resolve() == folder.resolve()

    def send(self, checkpoint: Path, record: dict[str, Any]) -> None:
        system, home = self._system, f"{self._root.rstrip('/')}/{checkpoint.name}"
        system.invalidate_cache()
        names = _files_of(checkpoint, record)
        if system.exists(f"{home}/{_RECORD}"):
            try:
                theirs = json.loads(system.cat_file(f"{home}/{_RECORD}"))
            except ValueError:  # a try that was cut off
                theirs = {"run": record["run"]}
            if theirs.get("run") != record["run"] and not self._overwrites:
                raise CheckpointError("another run's checkpoint has that name there")
            if theirs.get("files") == record["files"]:
                names = [_RECORD]
            else:
                system.rm_file(f"{home}/{_RECORD}")
        for name in names:
            system.makedirs(f"{home}/{name}".rpartition("/")[0], exist_ok=True)
            system.put_file(str(checkpoint / name), f"{home}/{name}")
            if system.size(f"{home}/{name}") != (checkpoint / name).stat().st_size:
                raise OSError(f"{name} has arrived with another size")


class Hub:
    """A checkpoint is one commit, so it is whole or absent."""

    def __init__(self, url: str) -> None:
        found = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)((?:/[^/]+)*)/?", url)
        if not found:
            raise Error(f"a Hub URL is hf://OWNER/MODEL, and perhaps a folder, unlike {url!r}")
        self.url, self._repository, self._within = url.rstrip("/"), found[1], found[2]
        self._hub = _library("huggingface_hub", "hub")
        self._api = self._hub.HfApi()

    def send(self, checkpoint: Path, record: dict[str, Any]) -> None:
        self._api.create_repo(self._repository, private=True, exist_ok=True)
        home = f"{self._within}/{checkpoint.name}".lstrip("/")
        operations = [
            self._hub.CommitOperationAdd(f"{home}/{name}", checkpoint / name)
            for name in _files_of(checkpoint, record)
        ]
        message = f"Step {record['step']}"
        self._api.create_commit(self._repository, operations, commit_message=message)


class Mlflow:
    """Registers a model version. Its files are logged to a run, unless they lie at `source`."""

    def __init__(self, model: str, source: str | None) -> None:
        self.url, self._model, self._source = f"the MLflow model {model}", model, source
        self._mlflow = _library("mlflow", "mlflow")
        self._client = self._mlflow.MlflowClient()
        self._run: str | None = None

    def note_active_run(self) -> None:
        """Only the thread that has started a run sees it."""
        if active := self._mlflow.active_run():
            self._run = active.info.run_id

    def send(self, checkpoint: Path, record: dict[str, Any]) -> None:
        client = self._client
        if self._run is None:
            self._run = client.create_run(self._experiment(), run_name=self._model).info.run_id
            client.set_terminated(self._run)
        for metric, value in record["metrics"].items():
            client.log_metric(self._run, metric, value, step=record["step"])
        try:
            client.create_registered_model(self._model)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"version_id": record["version_id"], "step": str(record["step"])}
        query = f"run_id = '{self._run}' and tags.version_id = '{record['version_id']}'"
        if any(each.name == self._model for each in client.search_model_versions(query)):
            return
        source = self._source
        if source is None:
            for name in _files_of(checkpoint, record):
                within = Path("checkpoints", checkpoint.name, name).parent
                client.log_artifact(self._run, str(checkpoint / name), str(within))
            source = f"{client.get_run(self._run).info.artifact_uri}/checkpoints"
        client.create_model_version(self._model, f"{source}/{checkpoint.name}", self._run, tags)

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))
