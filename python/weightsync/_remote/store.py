"""The options of a store, through which versions reach engines with no connection to a trainer."""

import dataclasses

from weightsync._errors import Error
from weightsync._remote.locations import Location, StoreAccess, access_to

_MOST_BETWEEN_ANCHORS = 1000
_SECONDS_TO_RETRY = 60  # for an engine, which has no timeout of its own


@dataclasses.dataclass(frozen=True)
class Store:
    """A folder or an fsspec URL that holds versions. docs/stores.md describes the options."""

    url: Location = dataclasses.field(repr=False)  # it may have a password
    _: dataclasses.KW_ONLY
    anchor_every: int = 25
    keep_last: int | None = 100

    def __post_init__(self) -> None:
        every, last = self.anchor_every, self.keep_last
        if type(every) is not int or not 1 <= every <= _MOST_BETWEEN_ANCHORS:
            limit = _MOST_BETWEEN_ANCHORS
            raise Error(f"anchor_every must be a whole number from 1 to {limit}, not {every!r}")
        if last is not None and (type(last) is not int or not 1 <= last < 2**63):
            raise Error(f"keep_last must be a whole number from 1, or None, not {last!r}")


def access_to_follow(follow: Location | Store) -> StoreAccess:
    return access_to(
        "follow", follow.url if isinstance(follow, Store) else follow, _SECONDS_TO_RETRY
    )
