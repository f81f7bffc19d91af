"""A stand-in for a link that fails or hangs: the local file system, steered by files."""

import random
import time
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem


class Flaky(LocalFileSystem):
    protocol = ("flaky",)

    def __init__(self, steering):
        super().__init__()
        self._steering, self._count = Path(steering), 0

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("flaky://")

    def ls(self, path, **options):
        if (self._steering / "unreachable").exists():
            raise ConnectionRefusedError("the link is down")
        return super().ls(path, **options)

    def put_file(self, source, target, **options):
        while (self._steering / "hangs").exists():
            (self._steering / "has hung").touch()
            time.sleep(0.01)
        random.random()  # as S3's client does
        failures, self._count = self._steering / "failures", self._count + 1
        if self._count == 3 and failures.exists() and (left := failures.read_text()):
            failures.write_text(left[1:])
            raise ConnectionResetError("the link broke")
        self.pipe_file(target, Path(source).read_bytes())

    def pipe_file(self, path, value, **options):
        with (self._steering / "sent").open("a") as sent:
            print(Path(path).name, file=sent)
        super().pipe_file(path, value, **options)
