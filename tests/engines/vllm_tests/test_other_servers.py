"""Real vLLM servers that each need flags of their own."""

import base64
import io
import re
import resource
import subprocess
import urllib.error
from pathlib import Path

import PIL.Image
import pytest
import safetensors.torch
import torch
import transformers

import models
import outside
import weightsync
from servers import IS_OWN_VLLM, PLUGIN, environment, has_plain_operators, serving, small_llama


@pytest.fixture(scope="module")
def stock(versions):
    with serving(versions.start, VLLM_RELOAD_MODE="layerwise") as server:
        yield server


def test_stock_vllm_takes_each_version_through_a_folder(stock, versions, tmp_path):
    model = versions.trainer("full")
    with weightsync.Publisher(model, engines=stock.url, checkpoints=tmp_path) as publisher:
        stock.says()
        status, found = outside.doctor(stock.url)
        assert status == 0
        assert outside.verdicts(found, "plugin", "folder") == ["missing", "works"]
        assert "--weight-transfer-config" in found["nccl"]["text"]
        for step, letter in enumerate("aba", 1):
            versions.become(model, letter)
            assert publisher.publish(step).wait().engines[0].transport == "folder"
            assert stock.says() == versions.cold("full", letter)
            assert stock.ask("/weight_info") == {"weight_version": str(step)}
        with pytest.raises(weightsync.Mismatch, match="more tensors do not match"):
            weightsync.Publisher(models.llama(), engines=stock.url)


@pytest.mark.skipif(not IS_OWN_VLLM, reason="another build has another NCCL, or none")
def test_stock_vllm_tells_the_version_of_its_nccl_and_its_gpu(stock):
    """Only a trainer on a GPU asks, so a C++ test makes the calls."""
    major, minor, patch = torch.cuda.nccl.version()[:3]  # this vLLM has the same PyTorch
    settings = environment(VLLM_URL=stock.url, VLLM_NCCL=f"{major}{minor:02}{patch:02}")
    command = [Path(__file__).parents[3] / "build/tests/weightsync_tests"]
    command += ["--gtest_filter=RealVllm.*", "--gtest_also_run_disabled_tests"]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=120)
    assert "[  PASSED  ] 1 test" in done.stdout, done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about vLLM's CPU backend")
def test_stock_vllm_that_would_fail_midway_is_refused_while_it_serves(versions, tmp_path):
    model = versions.save_small(tmp_path)
    with serving(tmp_path) as vllm:
        with pytest.raises(weightsync.EngineError, match="VLLM_RELOAD_MODE=layerwise"):
            weightsync.Publisher(model, engines=vllm.url)
        status, found = outside.doctor(vllm.url)
        assert status == 1 and "VLLM_RELOAD_MODE=layerwise" in found["folder"]["text"]
        assert vllm.says()
        if not has_plain_operators():  # the compiled ones repack weights, and need the refusal
            with pytest.raises(urllib.error.HTTPError, match="500"):
                vllm.reload(tmp_path)


def test_an_adapter_goes_to_its_lora_serving_and_is_never_counted_twice(versions, tmp_path):
    model = versions.trainer("lora")
    for letter in "ab":
        versions.become(model, letter).save_pretrained(tmp_path / letter)
    flags = ["--enable-lora", "--max-lora-rank=8", "--api-key=secret", "--lora-modules"]
    flags += [f"{letter}={tmp_path / letter}" for letter in "ab"]
    with serving(versions.start, *PLUGIN, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as vllm:
        vllm.headers["Authorization"] = "Bearer secret"
        cold = {letter: vllm.says(model=letter) for letter in "ab"}
        assert cold["a"] != cold["b"]

        def publish(model, **options):
            with weightsync.Publisher(model, engines=vllm.url, token="secret", **options) as each:
                return each.publish(1).wait()

        for letter in "aba":
            assert publish(versions.become(model, letter), merge=False).bytes_sent < 1e6
            assert vllm.says(model="weightsync") == cold[letter]
        with pytest.raises(weightsync.EngineError, match="max_lora_rank"):
            publish(models.with_lora(versions.base(), r=16), merge=False)
        assert vllm.ask("/is_paused") == {"is_paused": False}
        vllm.sleep_and_forget()
        vllm.ask("/wake_up", {})
        assert vllm.says(model="weightsync") == cold["a"]

        publish(model)
        assert vllm.says(model=str(versions.start))[0] == versions.cold("lora", "a")[0]
        with pytest.raises(urllib.error.HTTPError, match="404"):
            vllm.says(model="weightsync")
        with pytest.raises(weightsync.Mismatch, match="may have been merged into"):
            publish(model, merge=False)
        publish(model, adapter=False)
        publish(versions.become(model, "b"), merge=False)
        assert vllm.says(model="weightsync") == cold["b"]


def test_two_workers_that_cannot_take_slices_share_one_copy_and_commit_together_or_not_at_all(
    versions, tmp_path
):
    model = versions.save_small(tmp_path / "start")
    with (
        serving(
            tmp_path / "start",
            *PLUGIN,
            "--tensor-parallel-size=2",
            "--enable-lora",
            VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
        ) as vllm,
        weightsync.Publisher(model, engines=vllm.url, transport="tcp") as publisher,
    ):
        before = vllm.says()
        models.perturb(model)
        second = int(re.search(r"Worker_TP1 pid=(\d+)", vllm.log.read_text())[1])
        mapped = int(Path(f"/proc/{second}/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.prlimit(second, resource.RLIMIT_AS)
        resource.prlimit(second, resource.RLIMIT_AS, (mapped + (4 << 20), limits[1]))
        with pytest.raises(weightsync.EngineError, match="worker 1: it cannot map"):
            publisher.publish(1).wait()
        resource.prlimit(second, resource.RLIMIT_AS, limits)
        vllm.ask("/reset_prefix_cache", {})
        assert vllm.says() == before

        assert publisher.publish(2).wait().bytes_sent == sum(p.nbytes for p in model.parameters())
        synced = vllm.says()
        model.save_pretrained(tmp_path / "next")
        vllm.reload(tmp_path / "next")
        assert vllm.says() == synced != before


def test_after_a_load_that_fails_on_two_workers_it_is_paused_until_the_next_version(
    versions, tmp_path
):
    config = small_llama(versions.tokenizer)
    config.save_pretrained(tmp_path)  # with no weights, only vLLM itself can check a version
    versions.tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    with serving(tmp_path, *PLUGIN, "--tensor-parallel-size=2", "--load-format=dummy") as vllm:
        with (
            weightsync.Publisher(model, engines=vllm.url, rename={"mlp": "pml"}) as publisher,
            pytest.raises(weightsync.EngineError, match=r"pml.*serves nothing"),
        ):
            publisher.publish(1).wait()
        assert vllm.ask("/is_paused")["is_paused"]
        with weightsync.Publisher(model, engines=vllm.url) as publisher:
            publisher.publish(2).wait()
        _, (found,) = vllm.says(prompt=[5, 600, 700], max_tokens=1)
    expected = model(torch.tensor([[5, 600, 700]])).logits[0, -1].log_softmax(-1).max()
    assert max(found.values()) == pytest.approx(expected.item(), abs=1e-4)


def save_small_llava(tokenizer, folder):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tower = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=28,
        patch_size=14,
    )
    token = tokenizer.convert_tokens_to_ids("<image>")
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=small_llama(tokenizer), image_token_index=token
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM wants the tower's names as the Hub's checkpoints have them.
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    inner = r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."
    stored = {re.sub(*inner, name): tensor for name, tensor in stored.items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    transformers.LlavaProcessor(
        pictures,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="<image>What is this?",
    ).save_pretrained(folder)
    return transformers.LlavaForConditionalGeneration.from_pretrained(folder)


def test_the_same_image_gets_the_new_towers_embedding(versions, tmp_path):
    model = save_small_llava(transformers.AutoTokenizer.from_pretrained(versions.start), tmp_path)
    PIL.Image.effect_mandelbrot((28, 28), (-2, -1, 1, 1), 50).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    def sees(cached_as):
        image = {"type": "image_url", "image_url": {"url": url}, "uuid": cached_as}
        body = {"messages": [{"role": "user", "content": [image]}], "temperature": 0}
        body |= {"max_tokens": 2, "logprobs": True, "top_logprobs": 3}
        return vllm.ask("/v1/chat/completions", body)["choices"][0]["logprobs"]

    with (
        serving(tmp_path, *PLUGIN) as vllm,
        weightsync.Publisher(model, engines=vllm.url) as publisher,
    ):
        before = sees("one")
        with torch.no_grad():
            for parameter in model.model.vision_tower.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.3)
        publisher.publish(1).wait()
        assert sees("one") == sees("never seen") != before


def test_a_vllm_without_its_flags_gets_an_error_that_prints_them(versions):
    with (
        serving(versions.start, VLLM_SERVER_DEV_MODE="0") as vllm,
        pytest.raises(weightsync.EngineError, match=r"VLLM_PLUGINS=weightsync .*--weight-transfer"),
    ):
        weightsync.Publisher(versions.base(), engines=vllm.url)
