"""What the sweeps of vLLM's and of SGLang's architectures share. Each runs on two ranks."""

import collections
import contextlib
import gc
import json
import subprocess
import traceback
import warnings

import torch
import torch.distributed as dist
import transformers as hf

import weightsync


class Outcome(Exception):
    pass


@contextlib.contextmanager
def on_both(outcome):
    """A failure on either rank ends the architecture on both."""
    failures = [None, None]
    try:
        yield
        failure = None
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        failure = f"{outcome}: {type(error).__name__} in {where.name}: {str(error) or where.line}"[
            :400
        ]
    dist.all_gather_object(failures, failure)
    if any(failures):
        raise Outcome(failures[0] or failures[1])


def save_two(build, folders):
    """Saves the model that the engine starts from, and the trainer, which it returns."""
    trainer = build(1)
    for parameter in trainer.parameters():  # norms and biases start out alike
        parameter.data += torch.randn_like(parameter) * 0.1
    for model, folder in zip((build(0), trainer), folders, strict=True):
        if any("e_score_correction_bias" in name for name in model.state_dict()):
            model.config.topk_method = "noaux_tc"  # as in DeepSeek's checkpoints. Engines need it.
        model.save_pretrained(folder)
    return trainer


def sync(trainer, loader, load, name):
    """`load` runs in the pause. Returns the bytes that were sent."""
    workers = weightsync.Workers(dist.get_rank(), 2, name=name)
    with (
        weightsync.Receiver(
            loader, listen="127.0.0.1:0", workers=workers, on_commit=load
        ) as engine,
        weightsync.Publisher(trainer, engines=engine.url) as publisher,
    ):
        return publisher.publish(1).wait().bytes_sent


def assert_equal(found, expected):
    def bits(tensor):
        return tensor.data.contiguous().view(-1).view(torch.uint8)

    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(bits(found[name]), bits(value)), name


def check_each(cases, check, folder):
    """Rank 0 writes the outcomes to the folder."""
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    outcomes = {}
    for case in cases:
        try:
            outcomes[case] = check(case)
        except Outcome as outcome:
            outcomes[case] = str(outcome)
        gc.collect()
        if dist.get_rank() == 0:
            (folder / "outcomes.json").write_text(json.dumps(outcomes, indent=0))


def run_ranks(python, script, folder, environment, *cases):
    """Returns each case's outcome, and how many there are of each kind."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [python, script, rank, folder, *cases]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(ranks[-1].kill)
        assert [each.wait(1700) for each in ranks] == [0, 0]
    outcomes = json.loads((folder / "outcomes.json").read_text())
    counts = collections.Counter(each.partition(":")[0] for each in outcomes.values())
    print(counts)
    return outcomes, counts
