"""Runs the snippets of the manual as printed, each among the names that it takes for granted."""

import concurrent.futures
import contextlib
import re
import shlex
import socket
import subprocess
import types
from pathlib import Path
from unittest import mock

import openai
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader

import models
import outside
import weightsync
from hadamard import HadamardLinear
from reference import assert_same
from weightsync._commands.demo.tiny import save_tiny_model

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHOWN_ADDRESS = "127.0.0.1:8001"
SETTINGS = {}  # by a text that only its snippets have


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def setting(text):
    return lambda function: SETTINGS.setdefault(text, function)


class Snippet:
    """It never gets the address that it shows, which may be somebody's engine."""

    def __init__(self, code, receive, stack):
        self.code, self.receive, self.stack = code, receive, stack

    def run(self, url=None, elided="...", **names):
        address = url.removeprefix("http://") if url else "127.0.0.1:0"
        code = self.code.replace(SHOWN_ADDRESS, address).replace("...", elided)
        assert not re.search(r":8\d{3}\b", re.sub("#.*", "", code))
        names |= {"weightsync": weightsync, "torch": torch}
        exec(code.replace("1001", "201"), names)
        for each in names.values():
            if isinstance(each, weightsync.Receiver | weightsync.Publisher):
                self.stack.callback(each.close)
        return types.SimpleNamespace(**names)

    def pair(self):
        """A trainer's model, and an engine's with other weights and its receiver."""
        engine = models.llama(1)
        return models.llama(), engine, self.receive(engine)


def push(tensors, receiver):
    with weightsync.Publisher(tensors, engines=[receiver.url]) as publisher:
        publisher.publish(7).wait()


@setting("save=step % 100 == 0")
def the_trainers_loop(snippet):
    model, engine, receiver = snippet.pair()
    snippet.run(receiver.url, "perturb(model)", model=model, perturb=models.perturb)
    assert receiver.version == 200
    assert_same(engine, model)
    saved = transformers.AutoModelForCausalLM.from_pretrained("ckpt/step-200")
    assert_same(saved, model)


@setting("model.generate(...)")
def a_receiver(snippet):
    after = snippet.run(elided="torch.tensor([[3]]), max_new_tokens=1", model=models.llama(1))
    assert after.version is None
    push(models.llama(), after.receiver)
    assert_same(after.model, models.llama())


@setting('store="s3://bucket/run"')
def a_store(snippet):
    snippet.code = snippet.code.replace("s3://bucket/run", "store")
    model, engine = models.llama(), models.llama(1).bfloat16()
    after = snippet.run(elided="perturb(model)", model=model, engine=engine, perturb=models.perturb)
    outside.until(lambda: after.receiver.version == 30)
    assert_same(engine.state_dict(), model.bfloat16().state_dict())


@setting("weightsync.full_tensors(")
def full_tensors(snippet):
    sent = {}
    snippet.run(elided="send(name, tensor)", model=models.llama(), send=sent.__setitem__)
    expected = {name: p.bfloat16() for name, p in models.llama().named_parameters()}
    assert_same({name: sent[name] for name in expected}, expected)


@setting("weightsync.resume(checkpoints")
def resuming(snippet):
    save_tiny_model(Path("tiny"))
    tokenizer, ends = transformers.AutoTokenizer.from_pretrained("tiny"), []
    for seed in (0, 1):
        model = models.llama(seed)
        optimizer = models.optimizer_for(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
        given = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "engines": []}
        after = snippet.run(**given, loader=StatefulDataLoader(range(5)), tokenizer=tokenizer)
        ends.append(after.done)
    assert ends == [0, 200]
    assert_same(model, models.llama())


@setting("openai.OpenAI(")
def a_chat(snippet):
    save_tiny_model(Path("tiny"))
    with outside.serving("tiny") as url:
        assert snippet.run(url, openai=openai).reply.weight_version == {"first": None, "last": None}


@setting("engines=[client]")
def a_client(snippet):
    sent = {}
    client = types.SimpleNamespace(update_named_param=sent.__setitem__)
    snippet.run(model=models.llama(), client=client).publisher.publish(1).wait()
    assert_same(sent, models.llama().bfloat16().state_dict())


@setting("engine.load_weights")
def a_loader(snippet):
    sent = {}
    snippet.run(
        model=models.llama(), engine=types.SimpleNamespace(load_weights=sent.update), step=1
    )
    expected = {name: p.bfloat16() for name, p in models.llama().named_parameters()}
    assert_same({name: sent[name] for name in expected}, expected)


@setting("from weightsync.trl import")
def trl(snippet):
    """TRL is only in vLLM's environment, where `./run engines` runs this script."""
    script = (ROOT / "tests/engines/vllm_tests/grpo.py").read_text()
    assert snippet.code.partition("#")[0].strip() in script.splitlines()


@setting("weightsync.Shard(")
def stated_shards(snippet):
    given = {"q": torch.ones(4096, 64), "flat": torch.ones(11008 * 64), "norm": torch.ones(3)}
    snippet.code = snippet.code.replace(", 4096)", ", 64)")
    engine = {"q_proj.weight": torch.zeros(4096, 64), "up_proj.weight": torch.zeros(11008, 64)}
    engine["norm.weight"] = torch.zeros(3)
    urls = [snippet.receive(engine).url]
    snippet.run(**given, rank=0, rows=4096, start=0, urls=urls).publisher.publish(1).wait()
    assert all(each.all() for each in engine.values())


@setting("old/step-500")
def moving_over_from_torchs_checkpoints(snippet):
    old, model = models.llama(), models.llama(1)
    models.train_step(old, optimizer := models.optimizer_for(old), 0)
    saved = dict(zip(("model", "optim"), get_state_dict(old, optimizer), strict=True))
    saved["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 10).state_dict()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := models.optimizer_for(model), 3)
    with pytest.warns(Warning):
        dcp.save(saved, checkpoint_id="old/step-500")
        assert snippet.run(model=model, optimizer=optimizer, scheduler=scheduler).done == 500
    assert_same(model, old)
    assert scheduler.step_size == 10


@setting("engine.optimizer")
def the_loop_for_deepspeed(snippet):
    """A plain module stands in for the engine. `./run trainers` has the real frameworks."""
    engine, served, receiver = snippet.pair()
    engine.optimizer, engine.step = models.optimizer_for(engine), lambda: models.perturb(engine)
    assert snippet.run(engine=engine, urls=[receiver.url]).done == 0
    assert_same(served, engine)
    assert weightsync.peek("ckpt").step == 200


@setting("Publisher(chunks")
@setting("weightsync.Megatron(")
@setting("weightsync.TorchTitan(")
def another_frameworks_model(snippet):
    """The frameworks are only in the environments of `./run trainers`, so this checks the calls."""
    named = dict.fromkeys(("chunks", "config", "model_parts", "adapter", "urls"))
    with contextlib.ExitStack() as stack:
        classes = weightsync.Publisher, weightsync.Megatron, weightsync.TorchTitan
        patches = (
            mock.patch.object(c, "__init__", autospec=True, return_value=None) for c in classes
        )
        calls = list(map(stack.enter_context, patches))
        exec(snippet.code, named | {"weightsync": weightsync})
    assert any(each.called for each in calls)


@setting("PublishCallback(")
def a_callback(snippet):
    model, engine, receiver = snippet.pair()
    arguments = transformers.TrainingArguments("out", max_steps=3, use_cpu=True, report_to=[])
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    given = {"Trainer": transformers.Trainer, "model": model, "arguments": arguments, "rows": rows}
    snippet.run(receiver.url, "model, arguments, train_dataset=rows", **given).trainer.train()
    assert receiver.version == 3
    assert_same(engine, model)


@setting("engines=current_urls")
def a_fleet(snippet):
    receivers = [snippet.receive(models.llama(1)) for _ in range(3)]
    dead = snippet.stack.enter_context(outside.dead_engine(accepts=False))
    urls = [dead, *(each.url for each in receivers)]
    after = snippet.run(model=models.llama(), current_urls=lambda: urls, step=5)
    assert [*after.report.left_behind] == [dead]
    assert [each.version for each in receivers] == [5, 5, 5]


@setting('resume("models/base"')
def a_warm_start(snippet):
    trained, model = models.with_lora(models.llama()), models.with_lora(models.llama(1))
    model.add_adapter("reference", model.peft_config["default"])
    models.llama().save_pretrained("models/base")
    trained.save_pretrained("sft")
    snippet.run(model=model)
    model.set_adapter("reference")
    assert models.loss_of(model, 0) == models.loss_of(trained, 0)


@setting("weightsync.Wrapper(")
def a_wrapper(snippet):
    from hadamard import HADAMARD

    model = models.llama()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = HadamardLinear(mlp.up_proj, 4, seed=3)
    with weightsync.Publisher(model, wrappers=[HADAMARD], checkpoints="ckpt") as publisher:
        folder = publisher.save(1).wait().checkpoint
    loader = transformers.AutoModelForCausalLM
    after = snippet.run(HadamardLinear=HadamardLinear, AutoModelForCausalLM=loader, folder=folder)
    assert models.loss_of(after.model, 0) == models.loss_of(model, 0)


@setting("qkv_proj.weight.split(")
def slots(snippet):
    sizes = {"qkv_proj": (6144, 4096), "o_proj": (4096, 4096), "norm": (4096,)}
    layers = {n: types.SimpleNamespace(weight=torch.zeros(s).half()) for n, s in sizes.items()}
    given = {"q_rows": 4096, "kv_rows": 1024, "rank": 0, "kv_rank": 0, "tp_group": None}
    after = snippet.run(Slot=weightsync.Slot, **layers, **given)
    shapes = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (4096,)]
    names = [f"{name}.weight" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "norm")]
    sent = {name: torch.rand(shape).half() for name, shape in zip(names, shapes, strict=True)}
    push(sent, after.receiver)
    assert torch.equal(after.qkv_proj.weight, torch.cat([sent[name] for name in names[:3]]))


@setting("weightsync.Receiver(load_slices")
def a_loader_of_slices(snippet):
    taken, sent = {}, {"q_proj.weight": torch.rand(4096, 4096).bfloat16()}
    given = {"rows": 4096, "rank": 0, "device": "cpu", "tp_group": None}
    push(sent, snippet.run(Slot=weightsync.Slot, load_slices=taken.update, **given).receiver)
    assert torch.equal(taken["q_proj.weight"], sent["q_proj.weight"])


def on_loopback(snippet):
    """The integration suite runs these calls across hosts."""
    code = snippet.code.replace("0.0.0.0:8001", SHOWN_ADDRESS)
    snippet.code = code.replace("engine-0:8002", f"localhost:{outside.free_port()}")


@setting('listen="0.0.0.0:8001", workers=tp_group')
def workers_of_a_process_group(snippet):
    on_loopback(snippet)
    slot = weightsync.Slot("w", torch.zeros(4))
    push({"w": torch.ones(4)}, snippet.run(slots=[slot], tp_group=None).receiver)
    assert slot.tensor.all()


@setting('address="engine-0:8002"')
def workers_that_meet_at_an_address(snippet):
    on_loopback(snippet)
    slots = [weightsync.Slot("w", torch.zeros(2), shape=(4,), offsets=(at,)) for at in (0, 2)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(lambda r: snippet.run(rank=r, count=2, slots=[slots[r]]), (0, 1))
    push({"w": torch.arange(4.0)}, first.receiver)
    assert [slot.tensor.tolist() for slot in slots] == [[0, 1], [2, 3]]


@setting("manual_commit=True")
def a_batching_loop(snippet):
    weight, updates = torch.zeros(4), []

    def run_batch():
        if not updates:
            trainer = weightsync.Publisher({"w": torch.ones(4)}, engines=[url])
            updates.append(snippet.stack.enter_context(trainer).publish(1))
        if updates[0].done():
            raise StopIteration

    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"127.0.0.1:{free.getsockname()[1]}"
    with pytest.raises(StopIteration):
        snippet.run(url, slots=[weightsync.Slot("w", weight)], run_batch=run_batch)
    assert weight.tolist() == [1, 1, 1, 1]


@setting("ignore_config=")
def a_config_that_differs(snippet):
    _, engine, receiver = snippet.pair()
    model = models.llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0})
    with snippet.run(model=model, urls=[receiver.url]).publisher as publisher:
        publisher.publish(1).wait()
    assert_same(engine, model)


@setting("publisher.explain()")
def a_dry_run(snippet):
    model, _, receiver = snippet.pair()
    after = snippet.run(receiver.url, model=model, print=(printed := []).append)
    assert printed[0].engines[0].bytes_sent == sum(p.nbytes for p in after.model.parameters())
    assert receiver.version is None


@setting("report.seconds")
def one_version(snippet):
    model, engine, receiver = snippet.pair()
    snippet.run(publisher=weightsync.Publisher(model, engines=[receiver.url]), step=3)
    assert_same(engine, model)


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: re.sub(r"\W+", " ", code)[:50])
def test_a_python_snippet_does_what_its_page_says(code, receive, stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (check,) = (check for text, check in SETTINGS.items() if text in code)
    check(Snippet(code, receive, stack))


def test_the_commands_that_are_shown_exist():
    lines = [shlex.split(line, comments=True) for b in blocks("sh") for line in b.splitlines()]
    ours = [line[1:] for line in lines if line[:1] == ["weightsync"]]
    jobs = {line[1] for line in lines if line[:1] == ["./run"]}
    assert ours and jobs
    for arguments in ours:
        outside.assert_parses(arguments)
    usage = subprocess.check_output([ROOT / "run", "help"], text=True)
    assert jobs <= set(re.findall(r"^  (\w+)  ", usage, re.MULTILINE))


@pytest.mark.slow
def test_the_cpp_snippets_compile():
    given = "void* embeddings, std::shared_ptr<torch::nn::Module> net, decltype(net) sharded, "
    given += "c10::intrusive_ptr<c10d::ProcessGroup> process_group, int64_t rank, int64_t step"
    source = "#include <weightsync/libtorch.h>\n"
    source += "#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>\n"
    source += "".join(f"void f{i}({given}) {{\n{b}}}\n" for i, b in enumerate(blocks("cpp")))
    headers = Path(torch.__file__).with_name("include")
    folders = ROOT / "include", headers, headers / "torch/csrc/api/include"
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        *(f"-I{each}" for each in folders),
        "-xc++",
        "-",
    ]
    assert "Receiver" in source
    subprocess.run(command, input=source, text=True, check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target
