"""One real vLLM whose two workers are in two network namespaces."""

import pytest

import namespaced
from servers import IS_OWN_VLLM


@pytest.mark.skipif(not IS_OWN_VLLM, reason="two workers would need two GPUs")
def test_each_host_receives_only_its_workers_slices(versions):
    namespaced.assert_each_host_receives_only_its_slices("vllm", versions)
