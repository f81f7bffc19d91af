"""`weightsync verify` says where two versions differ, and by how much."""

import json

import hypothesis
import pytest
import safetensors.torch
import torch
from hypothesis import strategies as st

import outside
import plain


def folder_of(path, tensors):
    path.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, path / "model.safetensors")
    return path


def differences(*subjects):
    done = outside.run("verify", "--json", *subjects)
    told = json.loads(done.stdout)
    assert (done.returncode, told["equal"]) == (1, False)
    return {each["tensor"]: each for each in told["differences"]}, told["notes"]


def assert_measures(found, a, b):
    a, b = a.double(), b.double()
    at = [int(i) for i in torch.unravel_index((a - b).abs().argmax(), a.shape)]
    assert (found["elements"], found["changed"]) == (a.numel(), (a != b).sum())
    assert (found["at"], found["values"]) == (at, [a[tuple(at)], b[tuple(at)]])
    assert found["relative"] == pytest.approx(float((a - b).norm() / a.norm()))


DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int16])


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.integers(1, 9), max_size=3), DTYPES, DTYPES, st.integers(0, 99))
def test_two_folders_differ_as_torch_finds(tmp_path_factory, shape, first, second, seed):
    torch.manual_seed(seed)
    a = (torch.rand(shape) * 90 + 1).to(first)
    b = a.to(second, copy=True)
    b.view(-1)[::3] -= 2
    root, same = tmp_path_factory.mktemp("pair"), torch.ones(3)
    found, _ = differences(
        *(folder_of(root / n, {"w": t, "same": same}) for n, t in (("a", a), ("b", b)))
    )
    assert list(found) == ["w"]
    assert_measures(found["w"], a, b)


def test_nan_is_the_largest_difference_and_a_sign_of_zero_is_none(tmp_path):
    a = {"w": torch.tensor([1.0, 2.0, 3.0]), "z": torch.tensor([0.0])}
    b = {"w": torch.tensor([9.0, torch.nan, 3.0]), "z": torch.tensor([-0.0])}
    found, _ = differences(folder_of(tmp_path / "a", a), folder_of(tmp_path / "b", b))
    assert "2 of 3 values" in found["w"]["text"] and "[1]: 2 and nan" in found["w"]["text"]
    assert "equal as numbers" in found["z"]["text"]


def test_an_engines_values_are_fetched_also_if_they_have_drifted(receive, publish_to, tmp_path):
    engines, trainer = [plain.model(), plain.model()], plain.model()
    receivers = [receive(engine) for engine in engines]
    saved = plain.send(publish_to(trainer, *receivers, checkpoints=tmp_path), trainer, 2, save=True)
    saved = saved.wait().checkpoint
    engines[1][1].weight[5, 17] = 2.5
    for good in (saved, receivers[0].url):
        found, notes = differences(good, receivers[1].url)
        assert (list(found), notes) == (["1.weight"], [])
        assert_measures(found["1.weight"], trainer[1].weight, engines[1][1].weight)
    printed = outside.run("verify", saved, receivers[1].url).stdout
    assert "1.weight differs: 1 of 1400 values" in printed and "[5, 17]: 2 and 2.5" in printed


def test_an_engine_that_cannot_give_its_values_still_has_its_tensors_named(receive, tmp_path):
    url = receive(plain.model(1)).url
    found, notes = differences(folder_of(tmp_path, plain.model(2).state_dict()), url)
    assert found["0.bias"] == {"tensor": "0.bias", "text": "0.bias differs"}
    assert url in notes[0] and "no version" in notes[0]
