"""The user's function on an export, before the checkpoint becomes visible."""

import json
import subprocess

import pytest
import transformers

import models
import outside
import weightsync


def save(folder, on_export, **options):
    checkpoints = weightsync.Checkpoints(folder, on_export=on_export, shard_size=20000, **options)
    with weightsync.Publisher(models.llama(), checkpoints=checkpoints) as publisher:
        return publisher.save(1, state={}).wait().checkpoint


def test_its_changes_are_part_of_the_checkpoint_and_of_its_upload(tmp_path):
    def change(draft):
        assert not (tmp_path / "run/step-1").exists()
        config = transformers.AutoModelForCausalLM.from_pretrained(draft).config.to_dict()
        (draft / "config.json").write_text(json.dumps(config | {"team": "ours"}))
        (draft / "generation_config.json").unlink()
        (draft / "notes").mkdir()
        (draft / "notes/card é.md").write_text("A model card")
        (draft / "empty").touch()

    saved = save(tmp_path / "run", change, upload=tmp_path / "far", checksums="sha256")
    for folder in (saved, tmp_path / "far/step-1"):
        assert transformers.AutoConfig.from_pretrained(folder).team == "ours"
        assert (folder / "notes/card é.md").read_text() == "A model card"
        assert outside.run("verify", folder).returncode == 0
        checked = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, capture_output=True)
        assert checked.returncode == 0 and b"notes/card" in checked.stdout
        assert weightsync.resume(folder, models.llama(1)) == 1  # a changed file would warn


def overwrite_a_weight(draft):
    with min(draft.glob("model-*")).open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"1234")


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda draft: 1 / 0, "on_export failed with ZeroDivisionError"),
        (overwrite_a_weight, r"but model-00001.* has changed"),
        (lambda draft: (draft / "model.safetensors.index.json").unlink(), "index.json is missing"),
        (lambda draft: (draft / "resume/rank-0.json").write_text("{}"), "rank-0.json is cut short"),
        (lambda draft: (draft / "weightsync.json").touch(), "has made weightsync.json"),
        (lambda draft: (draft / "link").symlink_to("config.json"), "has made link"),
    ],
)
def test_a_failure_or_a_change_of_the_weights_leaves_no_checkpoint(tmp_path, function, text):
    with pytest.raises(weightsync.CheckpointError, match=text):
        save(tmp_path, function)
    assert not [each for each in tmp_path.iterdir() if each.is_dir()]
