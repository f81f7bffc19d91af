"""A program that lists, reads and writes the objects at a URL for the C++ core.

sync/store/remote_objects.cc starts it, describes its messages, and tries failed calls again.
"""

import contextlib
import errno
import glob
import json
import os
import socket
import struct
import threading
from typing import Any

from weightsync._remote import file_systems
from weightsync._remote.file_systems import Job, PermanentError

_LENGTH = struct.Struct("<Q")
_LARGEST_SINGLE_WRITE = 32 << 20


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)
        self.unread = 0  # bytes of the object that is being written

    def receive(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL) if size else b""
        if len(data) < size:
            raise EOFError
        return data

    def receive_object(self, most: int) -> bytes:
        size = min(most, self.unread)
        self.unread -= size
        return self.receive(size)

    def receive_message(self) -> Any:
        return json.loads(self.receive(*_LENGTH.unpack(self.receive(_LENGTH.size))))

    def send_message(self, message: dict[str, Any], data: bytes = b"") -> None:
        text = json.dumps(message).encode()
        self.socket.sendall(_LENGTH.pack(len(text)) + text)
        self.socket.sendall(data)


def _failure(error: Exception) -> dict[str, Any]:
    text = file_systems.describe(error)
    is_refused = file_systems.refuses_credentials(error)
    if is_refused:
        text = f"the credentials are missing, or do not allow it ({text})"
    elif isinstance(error, FileNotFoundError):
        text = f"it is missing ({text})"
    is_permanent = is_refused or isinstance(error, PermanentError | FileNotFoundError)
    text = text.encode(errors="replace").decode()
    return {"failure": text, "is_refused": is_refused, "is_permanent": is_permanent}


class _Location:
    """Each channel has a thread, which calls `serve`."""

    def __init__(self, job: Job) -> None:
        try:
            self._system, self._root = file_systems.open_url(job)
        except (ImportError, ValueError) as error:
            raise PermanentError(str(error)) from error
        self._has_folders = not file_systems.is_object_store(job["url"])
        if not isinstance(self._system.dircache, dict):  # the Hub's cache cannot be turned off
            self._system.dircache.use_listings_cache = False

    def serve(self, channel: _Channel) -> None:
        with channel.socket, contextlib.suppress(EOFError, OSError):
            while True:
                request = channel.receive_message()
                channel.unread = request.get("size", 0)
                try:
                    answer, data = self._answer(request, channel)
                except Exception as error:  # each library has exceptions of its own
                    answer, data = _failure(error), b""
                while channel.unread:
                    channel.receive_object(_LARGEST_SINGLE_WRITE)
                channel.send_message(answer, data)

    def _answer(self, request: dict[str, Any], channel: _Channel) -> tuple[dict[str, Any], bytes]:
        system, path = self._system, f"{self._root}/{request.get('name', '')}".rstrip("/")
        match request["call"]:
            case "require_bucket" if not self._has_folders:
                file_systems.require_bucket(system, self._root)
            case "list":
                system.invalidate_cache()
                names = file_systems.entries_in(system, path)
                return {"names": [name for name in names if name.isprintable()]}, b""
            case "read":
                data = self._read(path, request["offset"], request["most"])
                return {"size": len(data)}, data
            case "write":
                self._write(path, channel)
            case "remove":
                with contextlib.suppress(FileNotFoundError):
                    self._remove(path)
        return {}, b""

    def _read(self, path: str, offset: int, most: int) -> bytes:
        try:
            return bytes(self._system.cat_file(path, start=offset, end=offset + most))
        except Exception as error:
            # A range that begins at the object's end is an error of some kind.
            is_in_doubt = getattr(error, "errno", None) in (None, errno.EINVAL)
            is_final = isinstance(error, FileNotFoundError) or file_systems.refuses_credentials(
                error
            )
            if is_final or not is_in_doubt or self._system.size(path) > offset:
                raise
            return b""

    def _write(self, path: str, channel: _Channel) -> None:
        system, size = self._system, channel.unread
        if self._has_folders:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if size <= _LARGEST_SINGLE_WRITE:
            system.pipe_file(path, channel.receive_object(size))
        else:
            file = system.open(path, "wb")
            try:
                while channel.unread:
                    file.write(channel.receive_object(_LARGEST_SINGLE_WRITE))
                file.close()
            except Exception:
                # Closing would complete the upload with what it has so far.
                with contextlib.suppress(Exception):
                    file.closed = True
                with contextlib.suppress(Exception):
                    file.discard()
                raise
        is_checked_by_the_store = size <= _LARGEST_SINGLE_WRITE and not self._has_folders
        if not is_checked_by_the_store and system.size(path) != size:
            raise OSError("it has arrived with another size")

    def _remove(self, path: str) -> None:
        files = self._system.find(path)
        # `rm` deletes many objects in one request, but takes their names for patterns.
        if len(files) > 1 and not self._has_folders and not any(map(glob.has_magic, files)):
            self._system.rm(files)
        else:
            for file in files:
                self._system.rm_file(file)
        if self._has_folders and self._system.isdir(path):
            for folder in sorted({path, *self._system.find(path, withdirs=True)}, reverse=True):
                self._system.rmdir(folder)


def main() -> None:
    control = _Channel(os.dup(0))
    try:
        location = _Location(control.receive_message())
    except Exception as error:
        control.send_message(_failure(error))
        return
    control.send_message({})
    while descriptors := socket.recv_fds(control.socket, 1, 1)[1]:
        threading.Thread(target=location.serve, args=[_Channel(*descriptors)], daemon=True).start()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):
        main()
    os._exit(0)  # the parent has gone, so no call is waited for
