"""Stops a forked child from using its parent's publishers and receivers.

The child has copies of those objects but none of their threads, and it shares their sockets.
"""

import ctypes
import os
import weakref
from typing import Any

from weightsync._errors import Error

_owners: "weakref.WeakSet[Any]" = weakref.WeakSet()


def guard(owner: Any) -> None:
    """Registers `owner`, so that a forked child sets its `_forked` and leaks its `_native`."""
    _owners.add(owner)


def require_unforked(owner: Any) -> None:
    if owner._forked:
        raise Error(f"this {type(owner).__name__} belongs to the process that this one forked from")


def leak(native: object) -> None:
    """Keeps the object alive for ever, so that its destructor never runs."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def _disown() -> None:
    for owner in list(_owners):
        owner._forked = True
        leak(owner._native)


os.register_at_fork(after_in_child=_disown)
