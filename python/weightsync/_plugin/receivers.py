"""Starts and replaces the Receiver of one of an engine's workers."""

import dataclasses
import ipaddress
import os
import secrets
from pathlib import Path

from weightsync._engine.loaders import Loader
from weightsync._engine.receiver import Receiver
from weightsync._engine.workers import Workers


@dataclasses.dataclass(frozen=True)
class Opening:
    """What worker 0 tells all workers, so that their receivers form one engine."""

    listen: str | None
    data_port: int = 0
    count: int = 1
    name: str = ""
    address: str = ""  # where the workers meet, unless they must all be on worker 0's host
    follow: str = ""


class WorkerReceiver:
    """Holds the worker's receiver, if it has one.

    Opening and closing wait for other workers or for an update, and those may be waiting for the
    worker's own thread. So that thread calls them through `in_background`.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.receiver: Receiver | None = None

    def open(self, loader: Loader, opening: Opening) -> Receiver:
        self.close()
        self.receiver = Receiver(
            loader,  # type: ignore[arg-type]
            listen=opening.listen,
            follow=opening.follow or None,
            data_port=opening.data_port,
            insecure=is_insecure(),
            workers=Workers(self._rank, opening.count, name=opening.name, address=opening.address),
        )
        return self.receiver

    def close(self) -> None:
        receiver, self.receiver = self.receiver, None
        if receiver is not None:
            receiver.close()


def needs_token(engine: str) -> str:
    return (
        f"{engine}'s plugin does not listen beyond loopback with no token. Set WEIGHTSYNC_TOKEN "
        f"for {engine} and for the trainer, or on a network that you trust, "
        f"WEIGHTSYNC_INSECURE=1 for {engine}"
    )


def refusal_of(engine: str, given: str, host: str, keys: list[str]) -> tuple[int, str] | None:
    """Applies the rule of the plugin's ports, and the engine's keys, to whoever asks for a port.

    Returns an HTTP status and a message, unless a caller on `host` with that token is admitted.
    """
    token = os.environ.get("WEIGHTSYNC_TOKEN", "").strip()
    if keys := [token] if token else list(filter(None, keys)):
        if any(secrets.compare_digest(given.encode(), key.encode()) for key in keys):
            return None
        wanted = "its WEIGHTSYNC_TOKEN" if token else f"{engine}'s API key, or else its admin key"
        cause = "The token that was given is another" if given else "No token was given"
        advice = "Give it as token=, as --token, or in the caller's WEIGHTSYNC_TOKEN"
        return 401, f"{engine}'s plugin needs {wanted}. {cause}. {advice}"
    if is_insecure() or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback:
        return None
    return 403, needs_token(engine)


def is_insecure() -> bool:
    return os.environ.get("WEIGHTSYNC_INSECURE", "").strip() == "1"


def host_identity() -> str:
    """Equal in processes that have the same loopback interface."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
