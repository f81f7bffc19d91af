"""weightsync's exceptions, and two checks of arguments that raise them."""


class Error(Exception):
    """Any failure that weightsync reports."""


class Mismatch(Error):
    """Two models differ in names, shapes, dtypes or tying."""


class NonFinite(Error):
    """A tensor holds NaN or infinity, or overflows the dtype that it is sent in."""


class EngineError(Error):
    """An engine could not be reached, or did not take the version."""


class Fenced(Error):
    """A newer publisher has taken the engine or the store over."""


class CheckpointError(Error):
    """A checkpoint could not be written or read."""


class StoreError(Error):
    """A store could not be written or read."""


class WaitTimeout(Error, TimeoutError):
    """The timeout that the caller passed to `wait` has run out. The update continues."""


# Tracebacks and pickles then show the public names, such as weightsync.Error.
for _public in (Error, Mismatch, NonFinite, EngineError, Fenced, CheckpointError, StoreError):
    _public.__module__ = "weightsync"


def seconds(name: str, value: float) -> float:
    """Checks an option that is a length of time."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e7:
        raise Error(f"{name} must be a number of seconds above 0 and up to 1e7, not {value!r}")
    return float(value)


def require_utf8(what: str, text: str, kind: type[Error] = Error) -> None:
    """Refuses a string with surrogates, which Python makes from a file name that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise kind(f"{what} must be valid UTF-8, and {text!r} is not") from None
