"""One real SGLang whose two workers are in two network namespaces."""

import namespaced


def test_each_host_receives_only_its_workers_slices(versions):
    namespaced.assert_each_host_receives_only_its_slices("sglang", versions)
