"""A real vLLM with two workers, which follows a store."""

import functools

import pytest

from following import assert_follows
from servers import PLUGIN, serving


def test_it_follows_a_store_without_dev_mode(versions, tmp_path):
    settings = {"VLLM_PLUGINS": "weightsync,plain_cpu", "VLLM_SERVER_DEV_MODE": "0"}
    start = functools.partial(serving, versions.start, *PLUGIN, "-tp=2", **settings)
    assert_follows(versions, start, f"local://{tmp_path}")


def test_it_does_not_start_if_it_could_not_follow(versions, tmp_path):
    with (
        pytest.raises(AssertionError, match="the engine did not start"),
        serving(versions.start, *PLUGIN, WEIGHTSYNC_FOLLOW=str(tmp_path)),
    ):
        pass
