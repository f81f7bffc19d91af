"""Stock engines, through a folder. The servers are stand-ins."""

import json
import pickle
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import models
import outside
import weightsync
from reference import assert_same, frozen, weights_of
from stand_ins import ADMIN_KEY, Sglang, Vllm, untouched

HALF = torch.bfloat16


@pytest.fixture(params=[Vllm, Sglang])
def kind(request):
    return request.param


@pytest.fixture
def start(stack, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_ADMIN_KEY", ADMIN_KEY)

    def start(kind, model=None, **options):
        return stack.enter_context(kind(model or models.llama(1).to(HALF), **options))

    return start


def drafting(method, draft):
    return {"speculative_config": {"method": method, "draft_model_config": {"model": draft}}}


def saved(model, folder):
    model.save_pretrained(folder)
    return {"model": model, "started_from": folder}


def test_each_version_arrives_merged_in_the_engines_dtype_under_its_step(kind, start, publish_to):
    model, engines = models.with_lora(models.llama()), [start(kind), start(Vllm)]
    publisher = publish_to(model, *engines)
    for step in (1, 2, 3):
        models.perturb(model)
        update = publisher.publish(step)
        assert update.done()
        report = pickle.loads(pickle.dumps(update.wait()))
        for engine, told in zip(engines, report.engines, strict=True):
            assert_same(engine.model, weights_of(model, HALF))
            assert (engine.version, engine.is_paused, engine.cache) == (str(step), False, set())
            assert (told.name, told.transport) == (engine.url, "folder")
            assert "nccl was passed over" in told.notes[0]
    assert Path(engines[0].path).resolve() == Path(engines[1].path).resolve()


def test_only_the_served_folder_is_kept_and_a_temporary_one_goes_with_the_publisher(
    kind, start, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model, engine = models.llama(), start(kind)
    for checkpoints, left in ((None, 0), (tmp_path / "a folder é", 1)):
        with weightsync.Publisher(model, engines=engine.url, checkpoints=checkpoints) as publisher:
            for step in (1, 2, 3):
                models.perturb(model)
                publisher.publish(step)
                assert len(list(tmp_path.rglob("*.index.json"))) == 1
        assert len(list(tmp_path.rglob("*.index.json"))) == left


def test_the_checkpoint_has_the_bytes_that_the_engine_gets(start, publish_to, tmp_path):
    model, engine = models.llama(), start(Vllm)
    report = publish_to(model, engine, checkpoints=tmp_path).publish(1, save=True).wait()
    assert_same(type(model).from_pretrained(report.checkpoint), engine.model)
    assert_same(engine.model, weights_of(model, HALF))


def test_beside_a_receiver_it_goes_last_and_only_if_that_has_committed(start, receive, publish_to):
    model, own, stock = models.llama(), models.llama(1), start(Vllm)
    receiver = receive(own)
    publisher = publish_to(model, stock, receiver)
    assert [each.transport for each in publisher.publish(1).wait().engines] == ["shm", "folder"]
    assert_same(own, model)
    assert_same(stock.model, weights_of(model, HALF))
    receiver.close()
    models.perturb(model)
    with untouched(stock), pytest.raises(weightsync.EngineError):
        publisher.publish(2).wait()


@pytest.mark.parametrize(
    ("in_flight", "of_vllm", "of_sglang"),
    [
        ("finish", ["wait", "keep"], ["in_place", "retract", False, False, False]),
        ("keep", ["keep"], ["retract", False, False, False]),
        ("abort", ["abort", "keep"], ["retract", False, True, False]),
    ],
)
def test_requests_in_flight_meet_the_chosen_fate(in_flight, of_vllm, of_sglang, start, publish_to):
    engines = start(Vllm), start(Sglang)
    publish_to(models.llama(), *engines, in_flight=in_flight).publish(1).wait()
    for engine, expected in zip(engines, (of_vllm, of_sglang), strict=True):
        keys = ("mode", "abort_all_requests")
        assert [given[key] for _, given in engine.calls for key in keys if key in given] == expected


def test_an_sglang_before_1_drains_within_its_reload(start, publish_to):
    engine = start(Sglang)
    engine.release = "0.5.23"
    publish_to(models.llama(), engine).publish(1).wait()
    assert engine.version == "1"
    assert not [given for _, given in engine.calls if "mode" in given]


def test_an_sglang_before_1_does_not_load_a_version_after_its_drain_timed_out(start, publish_to):
    class Busy(Sglang):
        requests_ended, reload_ended = threading.Event(), threading.Event()
        get_get_server_info = Sglang.get_server_info

        def post_update_weights_from_disk(self, **given):
            try:
                self.requests_ended.wait(60)
                return super().post_update_weights_from_disk(**given)
            finally:
                self.reload_ended.set()

    engine = start(Busy, release="0.5.23")
    publisher = publish_to(models.llama(), engine, timeout=2, drain_timeout=0.5)
    with untouched(engine):
        with pytest.raises(weightsync.EngineError, match=r"Raise drain_timeout.*holds new"):
            publisher.publish(1).wait()
        engine.requests_ended.set()
        assert engine.reload_ended.wait(60)


@pytest.mark.parametrize(
    ("changes", "text"),
    [({"vocab_size": 70}, "vocabulary resized"), ({"num_hidden_layers": 3}, "layers")],
)
@pytest.mark.parametrize("where", ["folder", "cache", "after a version"])
def test_another_model_is_refused_before_the_engine_is_touched(
    changes, text, where, start, publish_to, tmp_path, monkeypatch
):
    repository = tmp_path / "hub/models--some--model"
    options = saved(models.llama(1), repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    engine = start(Vllm, **options if where == "folder" else {})
    if where == "after a version":
        publish_to(models.llama(), engine).publish(1).wait()
    engine.calls.clear()
    with pytest.raises(weightsync.Mismatch, match=text):
        weightsync.Publisher(models.llama(**changes), engines=engine.url)
    assert engine.calls == []


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}


def override(engine, settings):
    engine.hf_overrides = settings
    if isinstance(engine, Sglang):
        engine.flags["json_model_override_args"] = json.dumps(settings)


@pytest.mark.parametrize("is_readable", [True, False])
def test_overrides_are_compared_whether_or_not_its_config_can_be_read(
    kind, is_readable, start, publish_to, tmp_path
):
    engine = start(kind, **saved(models.llama(1), tmp_path) if is_readable else {})
    override(engine, {"rope_scaling": YARN, "max_position_embeddings": 4096})
    with pytest.raises(weightsync.Mismatch, match='"default" in the trainer but "yarn" in'):
        publish_to(models.llama(), engine)
    assert engine.calls == []
    publish_to(models.llama(), engine, ignore_config=["rope_parameters"]).publish(1).wait()

    override(engine, {"max_position_embeddings": 4096})
    (told,) = publish_to(models.llama(), engine).explain().engines
    assert any("cannot be read" in note for note in told.notes) != is_readable


def test_verify_compares_the_configs_though_it_cannot_hash(kind, start, tmp_path):
    engine = start(kind, **saved(models.llama(1), tmp_path))
    done = outside.run("verify", tmp_path, engine.url)
    assert done.returncode != 0 and done.stderr.endswith("The configs are equal.\n")
    override(engine, {"rms_norm_eps": 0.1})
    told = f"rms_norm_eps is 1e-06 in {tmp_path} but 0.1 in {engine.url}"
    assert told in outside.run("verify", tmp_path, engine.url).stderr


def test_what_its_checkpoint_has_in_fp32_is_sent_and_saved_so(kind, start, publish_to, tmp_path):
    served = models.llama(1, tie_word_embeddings=False).to(HALF)
    served.model.norm.float()
    engine = start(kind, **saved(served, tmp_path / "start"))
    model = models.llama(tie_word_embeddings=False)
    models.perturb(model)
    norm = model.model.norm.weight
    assert not torch.equal(norm, norm.to(HALF).float())
    publisher = publish_to(model.state_dict(), engine, checkpoints=tmp_path / "run")
    folder = publisher.publish(1, save=True).wait().checkpoint
    assert torch.equal(served.model.norm.weight, norm)

    served.model.norm.weight.data.zero_()
    assert outside.run("push", folder, engine.url).returncode == 0
    assert torch.equal(served.model.norm.weight, norm)


def test_with_no_checkpoint_to_read_its_layers_are_still_counted(start, publish_to):
    engine = start(Vllm)
    with untouched(engine), pytest.raises(weightsync.Mismatch, match="has 2 layers"):
        publish_to(models.llama(num_hidden_layers=1), engine).publish(1).wait()


def test_ties_follow_the_checkpoint_that_it_was_started_from(kind, start, publish_to, tmp_path):
    untied = start(kind, **saved(models.llama(1, tie_word_embeddings=False), tmp_path / "a"))
    publish_to(models.llama(), untied).publish(1).wait()
    assert_same(untied.model, models.llama())
    tied = start(kind, **saved(models.llama(1), tmp_path / "b"))
    with pytest.raises(weightsync.Mismatch, match=r"lm_head\.weight"):
        weightsync.Publisher(models.llama(tie_word_embeddings=False), engines=tied.url)


def test_a_head_that_a_tied_checkpoint_also_stores_must_equal_the_embeddings(
    kind, start, publish_to, tmp_path
):
    model, options = models.llama(tie_word_embeddings=False), saved(models.llama(1), tmp_path)
    safetensors.torch.save_file(frozen(options["model"]), tmp_path / "model.safetensors")
    engine = start(kind, **options)
    publisher = publish_to(model, engine)
    with untouched(engine), pytest.raises(weightsync.Mismatch, match="values differ"):
        publisher.publish(1).wait()
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    publisher.publish(2).wait()
    assert_same(engine.model, model)


@pytest.mark.parametrize(
    ("kind", "flags", "text"),
    [
        (Vllm, {"load_config": {"load_format": "dummy"}}, "cannot reload a folder"),
        (Sglang, {"speculative_algorithm": "EAGLE3"}, "draft model too"),
        (Sglang, {"version": "0.5.23", "enable_memory_saver": True}, "released its weights"),
        (Sglang, {"served_model_name": "policy"}, "without --served-model-name"),
        (Vllm, drafting("mtp", "some/model"), "holds no draft layers"),
        (Sglang, {"model_path": "some/model-FP8"}, "it is quantised"),
    ],
)
def test_an_engine_that_a_folder_would_spoil_is_refused(kind, flags, text, start):
    engine = start(kind, release="0.36.0")
    engine.flags = flags
    with pytest.raises(weightsync.Error, match=text):
        weightsync.Publisher(models.llama(), engines=engine.url)


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("0.35.0", drafting("mtp", "some/model")),
        ("0.36.0", drafting("ngram", "some/model")),
        ("0.36.0", drafting("eagle3", "some/draft")),
    ],
)
def test_a_draft_that_vllm_does_not_reload_is_no_obstacle(release, flags, start, publish_to):
    model, engine = models.llama(), start(Vllm, release=release)
    engine.flags = flags
    publish_to(model, engine).publish(1).wait()
    assert_same(engine.model, weights_of(model, HALF))


@pytest.mark.parametrize(
    ("device", "release", "mode", "flags", "is_refused"),
    [
        ("cpu", "0.36.0+cpu", "auto", {}, True),
        ("cpu", "0.35.0", "auto", {"weight_transfer_config": {"backend": "nccl"}}, True),
        ("cpu", "0.35.0", "direct", {}, True),
        ("cpu", "0.36.0", "layerwise", {}, False),
        ("cpu", "0.36.0", "auto", {"lora_config": {"max_lora_rank": 8}}, False),
        ("cpu", "0.35.0", "auto", {}, False),
        ("cpu", "0.30.0", None, {"weight_transfer_config": {"backend": "nccl"}}, False),
        ("cuda", "0.36.0", "auto", {}, False),
    ],
)
def test_a_vllm_whose_reload_would_fail_midway_is_refused_untouched(
    device, release, mode, flags, is_refused, start, publish_to
):
    engine, model = start(Vllm, release=release), models.llama()
    engine.flags = flags | {"device_config": {"device": device}}
    engine.environment = {"VLLM_RELOAD_MODE": mode} if mode else {}
    if is_refused:
        with pytest.raises(weightsync.EngineError, match="VLLM_RELOAD_MODE=layerwise"):
            publish_to(model, engine)
        assert engine.calls == []
    else:
        assert publish_to(model, engine).publish(1).wait().engines[0].transport == "folder"


def test_codes_go_only_to_an_engine_that_was_started_from_codes(start):
    engine = start(Vllm)
    with pytest.raises(weightsync.Mismatch, match="not in FP8"):
        weightsync.Publisher(models.llama(), engines=engine.url, dtype=weightsync.Fp8("channel"))
    engine.quantization = "fp8"
    with pytest.raises(weightsync.Mismatch, match="it is quantised"):
        weightsync.Publisher(models.llama(), engines=engine.url)


def test_nan_and_an_unmerged_adapter_never_reach_it(kind, start, publish_to):
    model, engine = models.with_lora(models.llama()), start(kind)
    with pytest.raises(weightsync.Mismatch, match="merge=False"):
        weightsync.Publisher(model, engines=engine.url, merge=False)
    model.get_base_model().model.norm.weight.data[-1] = torch.nan
    with pytest.raises(weightsync.NonFinite, match=r"model\.norm\.weight"):
        publish_to(model, engine).publish(1)
    assert engine.calls == []


def test_a_load_that_fails_midway_is_repaired_by_a_whole_new_one(start, publish_to):
    model, engine = models.llama(), start(Sglang)
    engine.failing_loads = 1
    publish_to(model, engine).publish(1).wait()
    assert_same(engine.model, weights_of(model, HALF))
    assert not engine.is_paused


def test_vllm_goes_back_to_the_folder_before_if_it_cannot_load_the_new(start, publish_to, tmp_path):
    model, engine = models.llama(), start(Vllm, **saved(models.llama(1).to(HALF), tmp_path))
    publisher = publish_to(model, engine)
    for step in (1, 2):
        models.perturb(model)
        engine.failing_loads = 1
        with untouched(engine), pytest.raises(weightsync.EngineError, match="what it did before"):
            publisher.publish(step).wait()
        publisher.publish(step).wait()
        assert_same(engine.model, weights_of(model, HALF))


def test_a_mixture_stays_paused_until_any_trainers_next_version(kind, start, publish_to):
    model, engine = models.llama(), start(kind)
    engine.failing_loads = 100
    with pytest.raises(weightsync.EngineError, match=r"out of memory.*stays paused"):
        publish_to(model, engine).publish(1).wait()
    assert engine.is_paused
    engine.failing_loads = 0
    publish_to(model, engine).publish(2).wait()
    assert_same(engine.model, weights_of(model, HALF))
    assert not engine.is_paused


def test_success_with_nothing_loaded_is_caught_by_its_checksums(kind, start, publish_to):
    model, engine = models.with_lora(models.llama(1)), start(kind)
    engine.loads_nothing = True
    publisher = publish_to(model, engine)
    publisher.publish(1).wait()  # which might be what it holds already
    models.perturb(model)
    with pytest.raises(weightsync.EngineError, match="checksums are as before"):
        publisher.publish(2).wait()


def test_vllms_checksums_catch_it_at_the_first_version_if_a_norm_differs(start, publish_to):
    model, engine = models.llama(), start(Vllm)
    engine.loads_nothing = True
    models.perturb(model)
    with pytest.raises(weightsync.EngineError, match=r"norm\.weight is not the trainer's"):
        publish_to(model, engine).publish(1).wait()


def test_unchanged_weights_pass_and_checksums_end_once_they_have_changed(kind, start, publish_to):
    model, engine = models.llama(1), start(kind)
    publisher = publish_to(model, engine)
    for step in range(6):
        if step >= 2:
            models.perturb(model)
        publisher.publish(step).wait()
    assert sum("checker" in path for path, _ in engine.calls) == 3


@pytest.mark.parametrize("level", [0, 2])
def test_a_pause_or_sleep_of_the_users_own_outlasts_the_version(level, start, publish_to):
    model, engine = models.llama(), start(Vllm)
    engine.post_sleep(level, "abort")
    publish_to(model, engine).publish(1).wait()
    assert_same(engine.model, weights_of(model, HALF))
    assert engine.is_paused
    assert any(path == "/wake_up" for path, _ in engine.calls) == (level > 0)
    assert not engine.has_crashed


@pytest.mark.parametrize("in_flight", ["finish", "keep"])
def test_sglangs_released_weights_are_resumed_first_and_its_pause_stays(
    in_flight, start, publish_to
):
    model, engine = models.llama(), start(Sglang)
    engine.is_paused, engine.released = True, {"weights", "kv_cache"}
    publish_to(model, engine, in_flight=in_flight).publish(1).wait()
    assert_same(engine.model, weights_of(model, HALF))
    assert (engine.has_crashed, engine.released) == (False, {"kv_cache"})
    assert (engine.is_paused, engine.version) == (True, "1")


def test_sglang_that_cannot_see_the_folder_goes_on_serving(start, publish_to):
    engine = start(Sglang)
    load = engine.load
    engine.load = lambda folder: load(f"{folder}/on-another-host")
    with untouched(engine), pytest.raises(weightsync.EngineError, match=r"checkpoints=.*before"):
        publish_to(models.llama(), engine).publish(1).wait()


@pytest.mark.parametrize(
    ("admin_key", "api_key", "token", "text"),
    [
        (None, None, "a", "Start it with --admin-api-key KEY"),
        ("a", None, None, "only with its --admin-api-key"),
        ("a", "b", "b", "in WEIGHTSYNC_ADMIN_KEY if the token is its --api-key"),
        ("a", "b", "a", "only with its --api-key"),
    ],
)
def test_sglang_is_refused_at_once_unless_its_keys_are_given(
    admin_key, api_key, token, text, start, publish_to, monkeypatch
):
    monkeypatch.delenv("WEIGHTSYNC_ADMIN_KEY")
    engine = start(Sglang)
    engine.admin_key, engine.api_key = admin_key, api_key
    with pytest.raises(weightsync.EngineError, match=text):
        publish_to(models.llama(), engine, token=token)
    assert engine.calls == []


def test_a_vllm_with_no_metrics_cannot_promise_that_requests_finish(start, publish_to):
    model, engine = models.llama(), start(Vllm)
    engine.has_metrics = False
    with untouched(engine), pytest.raises(weightsync.EngineError, match="--disable-log-stats"):
        publish_to(model, engine).publish(1).wait()
    publish_to(model, engine, in_flight="abort").publish(1).wait()
    assert_same(engine.model, weights_of(model, HALF))


def test_a_pause_that_could_not_be_lifted_is_not_taken_for_the_users(start, publish_to):
    model, engine = models.llama(), start(Vllm)
    engine.missing = {"/wake_up", "/pause"}
    with pytest.raises(weightsync.EngineError, match="could not be resumed"):
        publish_to(model, engine).publish(1).wait()
    assert (engine.is_paused, engine.version) == (True, "default")
    engine.missing = set()
    publish_to(model, engine).publish(2).wait()
    assert (engine.is_paused, engine.worker_attributes) == (False, set())


def test_a_half_loaded_vllm_is_not_paused_again_which_could_run_it(start, publish_to):
    engine = start(Vllm)
    engine.failing_loads = 1  # and it has no earlier folder to go back to
    publish_to(models.llama(), engine).publish(1).wait()
    assert [path for path, _ in engine.calls if path in ("/sleep", "/pause")] == [
        "/sleep",
        "/pause",
    ]


def test_a_vllm_without_its_flags_gets_an_error_that_prints_them(start):
    engine = start(Vllm)
    engine.missing = {"/server_info"}
    with pytest.raises(
        weightsync.EngineError, match=r"VLLM_PLUGINS=weightsync .*--weight-transfer"
    ):
        weightsync.Publisher(models.llama(), engines=engine.url)


def test_a_vllm_that_fails_to_describe_itself_is_not_told_to_add_flags(start):
    engine = start(Vllm)
    engine.get_server_info = lambda **_: 1 / 0
    with pytest.raises(weightsync.EngineError, match=r"/server_info answered HTTP 500.*pip or uv"):
        weightsync.Publisher(models.llama(), engines=engine.url)


@pytest.mark.parametrize("release", ["0.99.0", "1.0.0", "0.35.1rc1.dev7+g1234", ""])
def test_a_release_that_is_not_known_is_not_passed_over_for_its_number(release, start, publish_to):
    report = publish_to(models.llama(), start(Vllm, release=release)).publish(1).wait()
    assert "started without --weight-transfer-config" in report.engines[0].notes[0]


@pytest.mark.parametrize(("kind", "release"), [(Vllm, "0.27.1+cpu"), (Sglang, "0.4.9.post2")])
def test_a_release_that_is_too_old_is_refused(kind, release, start):
    with pytest.raises(weightsync.EngineError, match="the oldest that works"):
        weightsync.Publisher(models.llama(), engines=start(kind, release=release).url)


def test_bad_options_are_refused(start, receive):
    stock, own = start(Vllm), receive(models.llama())
    with pytest.raises(weightsync.Error, match="finish, keep or abort, not 'wait'"):
        weightsync.Publisher(models.llama(), engines=stock.url, in_flight="wait")
    with pytest.raises(weightsync.Error, match="folder is for stock engines"):
        weightsync.Publisher(models.llama(), engines=own.url, transport="folder")
    with pytest.raises(weightsync.Mismatch, match="another dtype"):
        weightsync.Publisher(models.llama(), engines=[stock.url, start(Vllm, models.llama()).url])


def test_status_says_that_it_is_a_stock_engine(kind, start):
    done = outside.run("status", start(kind).url)
    assert done.returncode == 0 and "It is a stock" in done.stdout
