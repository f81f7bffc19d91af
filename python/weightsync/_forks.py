"""A forked child has copies of our objects, but none of their threads, and shares their sockets."""

import ctypes
import os
import weakref
from typing import Any

from weightsync._errors import Error

_owners: "weakref.WeakSet[Any]" = weakref.WeakSet()


def guard(owner: Any) -> None:
    """In a child, `owner._forked` is true, and `owner._native` is never destroyed."""
    _owners.add(owner)


def require_unforked(owner: Any) -> None:
    if owner._forked:
        raise Error(f"this {type(owner).__name__} belongs to the process that this one forked from")


def keep_for_good(native: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def _disown() -> None:
    for owner in list(_owners):
        owner._forked = True
        keep_for_good(owner._native)


os.register_at_fork(after_in_child=_disown)
