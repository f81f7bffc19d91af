"""The stored format: what this release writes, and tests/support/store_format_1, which `write`
made. That store must stay as it is.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import outside
import reference
import weightsync
from reference import assert_same
from stores import await_error, await_step, entries_of, read_as_the_manual_says

KEPT = Path(reference.__file__).with_name("store_format_1")


def version(step, size=3000):
    """Exact on any processor. `bytes` is stored as new values, and `same` never changes."""
    numbers = torch.arange(size)
    changes = sum((numbers % 97 == each) * (each - 2) * 3 for each in range(step + 1))
    return {
        "weight": (numbers % 200 + changes).bfloat16().view(-1, 50),
        "wide": (numbers[:500] + changes[:500]).float(),
        "bytes": torch.full((9,), step, dtype=torch.uint8),
        "same": torch.tensor(2**40),
    }


def write(folder, size=3000):
    model = version(0, size)
    with weightsync.Publisher(model, store=weightsync.Store(folder, anchor_every=3)) as publisher:
        for step in range(1, 7):
            for name, tensor in version(step, size).items():
                model[name].copy_(tensor)
            publisher.publish(step)
    assert outside.run("rollback", folder).returncode == 0


@pytest.mark.parametrize("size", [None, 600_000])
def test_a_reader_that_follows_the_manual_gets_every_version(size, tmp_path):
    store = tmp_path if size else KEPT
    if size:
        write(store, size)
    read = [read_as_the_manual_says(store, entry) for entry in entries_of(store)]
    assert [step for step, _ in read] == [1, 2, 3, 4, 5, 6, 5]
    for step, found in read:
        assert_same(found, version(step, size or 3000))


def test_the_kept_store_is_followed_version_by_version_and_a_trainer_goes_on_in_it(
    receive, publish_to, tmp_path
):
    store = shutil.copytree(KEPT, tmp_path / "store", ignore=shutil.ignore_patterns("versions"))
    (store / "versions").mkdir()
    receiver = receive(engine := version(0), follow=store)
    for entry, step in zip(entries_of(KEPT), [1, 2, 3, 4, 5, 6, 5], strict=True):
        shutil.copy(entry, store / "versions")
        await_step(receiver, step)
        assert_same(engine, version(step))
    publish_to(version(9), store=store).publish(9)
    await_step(receiver, 9)
    assert_same(engine, version(9))


def edit(path, change):
    """Leaves the checksum right."""
    fields = json.loads(path.read_text())
    del fields["checksum"]
    change(fields)
    rest = f'",{json.dumps(fields)[1:]}'
    checksum = reference.digest(torch.tensor(list(rest.encode()), dtype=torch.uint8))
    path.write_text(f'{{"checksum":"{checksum}{rest}')


@pytest.mark.parametrize(
    ("pattern", "change", "text"),
    [
        ("versions/*", lambda it: it.update(format=2), "Upgrade weightsync"),
        ("versions/*", lambda it: it.update(anchor="../../outside"), "not a version's key"),
        ("versions/*", lambda it: it["deltas"][0].update(key="/etc"), "not a version's key"),
        ("versions/*", lambda it: it.update(digest="0" * 32), "does not fit its anchor"),
        ("anchors/*/anchor.json", lambda it: it.update(files=["../x"]), "outside its folder"),
        ("anchors/*/anchor.json", lambda it: it.update(files=["/etc/x"]), "outside its folder"),
    ],
)
def test_a_name_that_leads_outside_and_an_unknown_format_are_refused(
    pattern, change, text, receive, tmp_path
):
    store = shutil.copytree(KEPT, tmp_path / "store")
    edit(max(store.glob(pattern)), change)
    await_error(receive(version(0), follow=store), text)
    if "Upgrade" in text:
        with pytest.raises(weightsync.StoreError, match=text):
            weightsync.Publisher(version(0), store=store)
