"""Downloads a checkpoint at a URL, of which each rank takes only the files that it reads."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from weightsync import _native
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.sources import CheckpointSources
from weightsync._checkpoints.upload.uploader import METADATA_FILE
from weightsync._errors import CheckpointError, StoreError
from weightsync._remote.locations import access_to

_SECONDS_TO_RETRY = 60


class DamagedDownload(Exception):
    """Is raised on all ranks, before any has changed a weight, so that they try an older one."""


class CheckpointDownload:
    """Every method is collective. Each rank has a folder of its own, `path`.

    Rank 0 takes the small files and the headers, which it broadcasts. The large files come only
    once the ranks know which they need. Every file is checked as it arrives.
    """

    def __init__(
        self, ranks: Ranks, sources: CheckpointSources, listed: str, metadata: dict[str, Any]
    ) -> None:
        """`listed` is the folder on rank 0 that has the checkpoint's weightsync.json."""
        self._ranks, self._shown, self._sizes = ranks, metadata["url"], metadata["files"]
        url, self._name = metadata["origin"]
        text = ranks.run_on_rank_zero(lambda: Path(listed, METADATA_FILE).read_text("utf-8"))

        def set_up() -> None:
            self.path = sources.folder_for_download(ranks.rank)
            (self.path / METADATA_FILE).write_text(text, "utf-8")
            access = access_to("the URL", url, min(sources.timeout, _SECONDS_TO_RETRY))
            self._native = _native.Downloads(access)

        ranks.run_on_all(set_up)

    def fetch_export(self) -> list[str]:
        """Returns the changes in files that resuming does not rely on."""
        names = [name for name in self._sizes if not name.startswith("resume/")]
        return self.fetch(names if self._ranks.rank == 0 else ())

    def fetch_outline(self) -> None:
        names = [name for name in self._sizes if name.startswith("resume/")]
        names = names if self._ranks.rank == 0 else []
        is_small = ("resume/rank-", "resume/random-")
        self.fetch([name for name in names if name.startswith(is_small)])
        self.fetch([name for name in names if not name.startswith(is_small)], only_headers=True)

    def fetch(self, names: Collection[str], only_headers: bool = False) -> list[str]:
        def download() -> Any:
            into, sizes = os.fsencode(self.path), {name: self._sizes[name] for name in names}
            try:
                if only_headers:
                    self._native.headers(self._name, sizes, into)
                else:
                    self._native.files(self._name, sizes, into, self._ranks.rank == 0)
            except StoreError as error:
                raise CheckpointError(f"cannot download {self._shown}: {error}") from error
            return json.loads(_native.damage_in_files(into, set(names), not only_headers))

        damage = [each for found in self._ranks.run_on_all(download) for each in found]
        if vital := [text for text, is_vital in damage if is_vital]:
            raise DamagedDownload(vital[0])
        return [text for text, _ in damage]
