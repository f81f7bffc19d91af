"""Keeps every process of Ray's from asking cloud metadata addresses, as it does when it starts."""

from ray._common.usage import usage_lib

usage_lib.get_cloud_from_metadata_requests = lambda: "unknown"
