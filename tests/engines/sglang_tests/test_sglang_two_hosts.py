"""One real SGLang whose two workers are in two network namespaces."""

import namespaced


def test_each_host_receives_only_its_workers_slices(versions):
    namespaced.assert_each_host_receives_only_its_slices("sglang", versions)


def test_with_no_plugin_and_no_shared_folder_it_takes_broadcasts(versions):
    assert namespaced.findings("stock-sglang", versions)["transport"] == "gloo"
