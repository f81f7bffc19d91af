"""Opens a URL's file system, in one of the programs that `launch.py` starts."""

import re
from typing import Any

Job = dict[str, Any]

# These stores have no folders, and making a folder would create its bucket.
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss")


class PermanentError(Exception):
    """A failure that a retry would repeat."""


def is_object_store(url: str) -> bool:
    return any(each in OBJECT_STORES for each in re.split("::|://", url))


def open_url(job: Job) -> tuple[Any, str]:
    """Returns the file system, and the URL's path in it."""
    import fsspec

    fsspec.config.conf.update(job.get("conf", {}))
    if "implementation" in job:
        fsspec.register_implementation(*job["implementation"], clobber=True)
    system, root = fsspec.core.url_to_fs(job["url"])
    return system, root.rstrip("/")


def entries_in(system: Any, folder: str) -> dict[str, bool]:
    """Lists a folder, and maps each name to whether it is a folder.

    Callers list rather than probe, because credentials that are limited to a prefix may list it,
    but may not ask for a file that is absent.
    """
    try:
        found = system.ls(folder, detail=True)
    except FileNotFoundError:
        return {}
    return {each["name"].rstrip("/").rpartition("/")[2]: each["type"] != "file" for each in found}


def refuses_credentials(error: Exception) -> bool:
    """s3fs raises PermissionError. gcsfs and adlfs, and a search for credentials, do not."""
    statuses = (getattr(error, name, None) for name in ("code", "status_code"))
    return (
        isinstance(error, PermissionError)
        or any(status in (401, 403) for status in statuses)
        or str(error).startswith("Forbidden")
        or any(word in type(error).__name__ for word in ("Credentials", "ProfileNotFound"))
    )


def require_bucket(system: Any, root: str) -> None:
    bucket = root.partition("/")[0]
    try:
        system.info(bucket)
    except FileNotFoundError:
        raise PermanentError(
            f"there is no bucket {bucket}. Correct the URL, or create it"
        ) from None
    except Exception as error:
        if not refuses_credentials(error):  # which may cover only a part of the bucket
            raise


def describe(error: Exception) -> str:
    """Returns one line, with the error's class if that is a library's."""
    kind = "" if isinstance(error, PermanentError) else f"{type(error).__name__}: "
    return " ".join(f"{kind}{error}".split())
