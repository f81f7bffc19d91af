"""The subcommands that need PyTorch. The C++ `weightsync` command delegates them to Python."""

import argparse
import importlib
import importlib.util
import os
import signal
import sys
from collections.abc import Callable

from weightsync._errors import Error
from weightsync._remote.locations import command_for


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}")
        return int(text)

    return parse


_EXAMPLES = {
    "serve": ["HuggingFaceTB/SmolLM2-135M-Instruct --port 8001", "ckpt/latest --dtype bfloat16"],
    "convert": ["last.ckpt model --config base", "base merged --adapter lora"],
    "demo": ["--tiny"],
    "bench": ["--rounds 5"],
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="weightsync")
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser(
        "serve",
        allow_abbrev=False,
        description="Serves a transformers model, and takes new weights while it does.",
    )
    serve.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    serve.add_argument("--port", type=_whole(0, 65535), default=8001, help="0 picks one (8001)")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    serve.add_argument(
        "--data-port", type=_whole(0, 65535), default=0, help="for weights; 0 picks one (0)"
    )
    serve.add_argument("--token", help="what trainers must give (WEIGHTSYNC_TOKEN)")
    serve.add_argument(
        "--insecure", action="store_true", help="with no token, admit any user and any host"
    )
    serve.add_argument("--certificate", help="a PEM file, to encrypt calls and weights")
    serve.add_argument("--private-key", help="its key, if that is not in that file")
    serve.add_argument(
        "--wait-for-version", action="store_true", help="/ready fails until the first version"
    )
    serve.add_argument("--follow", help="serve the newest version of this store")
    serve.add_argument("--tokenizer", help="where the tokenizer is, if not with the model")
    serve.add_argument(
        "--dtype",
        type=str.lower,
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="auto is the dtype that the model was saved in (auto)",
    )
    serve.add_argument("--device", type=str.lower, default="cpu", help="such as cuda:1 (cpu)")
    serve.add_argument(
        "--swap", choices=("flip", "copy", "in_place"), help="the swap mode (flip; on a GPU, copy)"
    )
    serve.add_argument(
        "--pin",
        choices=("request", "token"),
        default="request",
        help="whether a swap waits for a request to end, or only for a token (request)",
    )

    convert = commands.add_parser(
        "convert",
        description="Makes a Hugging Face folder from a checkpoint, and runs no code from it.",
    )
    convert.add_argument(
        "source",
        metavar="SOURCE",
        help="a torch.distributed.checkpoint folder, a file of torch.save, Lightning or Fabric, "
        "or a Hugging Face folder or name",
    )
    convert.add_argument("out", metavar="OUT", help="the folder to make")
    convert.add_argument(
        "--config", help="a folder or a Hub name with the model's config and tokenizer"
    )
    convert.add_argument(
        "--base", help="a folder or a Hub name with the model, for the tensors that SOURCE lacks"
    )
    convert.add_argument("--adapter", help="a PEFT folder to merge in")
    convert.add_argument("--key", help="where the model is in the checkpoint, such as app.model")
    convert.add_argument(
        "--dtype", type=str.lower, choices=("bfloat16", "float16", "float32"), help="(as it is)"
    )
    convert.add_argument("--shard-size", default="5GB", help="of the files (5GB)")

    push = commands.add_parser("push")  # only for --adapter; C++ has checked the arguments
    push.add_argument("folder")
    push.add_argument("urls", nargs="+")
    push.add_argument("--adapter", required=True)
    push.add_argument("--transport", default="auto")
    push.add_argument(
        "--ignore-config", action="extend", type=lambda text: text.split(","), default=[]
    )
    push.add_argument("--fan-out", action=argparse.BooleanOptionalAction)
    push.add_argument("--force", action="store_true")
    push.add_argument("--json", dest="as_json", action="store_true")
    push.add_argument("--token")
    push.add_argument("--timeout", type=float, default=60)
    push.add_argument("--drain-timeout", type=float)

    demo = commands.add_parser(
        "demo", description="Trains a LoRA on two ranks, and publishes each step to an engine."
    )
    models = demo.add_mutually_exclusive_group()
    models.add_argument("--model", help="a folder or a Hub name (SmolLM2-135M-Instruct)")
    models.add_argument("--tiny", action="store_true", help="a random model, with no download")

    bench = commands.add_parser(
        "bench", description="Times a sync on this machine, beside the loop that it replaces."
    )
    bench.add_argument("--rounds", type=_whole(1, 1000), default=9, help="for each median (9)")
    bench.add_argument("--tiny", action="store_true", help="a small model, to see that it runs")

    for name, examples in _EXAMPLES.items():
        command = commands.choices[name]
        command.formatter_class = argparse.RawDescriptionHelpFormatter
        command.epilog = "\n".join(["Examples:", *(f"  weightsync {name} {e}" for e in examples)])
    return parser


def main() -> int:
    if sys.argv[1:] == ["objects"]:  # the C++ commands ask for this to read a URL
        os.execv(sys.executable, command_for("weightsync._remote.objects"))
    parser = _parser()
    known, extras = parser.parse_known_args()
    # Show only the first unknown flag, because the rest may be a misplaced token.
    if extras:
        parser.error(f"{extras[0].partition('=')[0]!r} was not expected")
    arguments = vars(known)
    command = arguments.pop("command")
    # Treat SIGTERM like Ctrl-C, so that everything is closed in order.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        needs = {"serve": ["transformers"], "convert": []}.get(command, ["transformers", "peft"])
        extra = "serve" if command == "serve" else "demo"
        for package in needs:
            if importlib.util.find_spec(package) is None:
                raise Error(
                    f"{command} needs {package}. Install weightsync with its [{extra}] extra"
                )
        importlib.import_module(f"{__name__}.{command}").run(**arguments)
    except Error as error:
        print(f"weightsync: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
