import os

import pytest

import s3_server
from namespaces import ip


@pytest.fixture(scope="module")
def s3_of_the_module(tmp_path_factory):
    if os.environ["CONTAINERS"] == "namespaces":
        ip("link set lo up")
    with s3_server.running(tmp_path_factory.mktemp("s3")) as system:
        yield system


@pytest.fixture
def s3(s3_of_the_module):
    """A file system for the server, whose one bucket is empty."""
    if left := s3_of_the_module.find("bucket"):
        s3_of_the_module.rm(left)
    return s3_of_the_module
