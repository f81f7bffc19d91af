"""A real SGLang with two workers, which follows a store."""

import functools

from following import assert_follows
from servers import ADMIN_KEY, serving_sglang


def test_it_follows_a_store(versions, tmp_path):
    start = functools.partial(serving_sglang, versions.start, "--tp-size=2", plugin=True)
    assert_follows(versions, start, f"local://{tmp_path}", ADMIN_KEY)
