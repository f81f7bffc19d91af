"""The files of a Hugging Face folder that are not its model's weights, which `convert` copies."""

import fnmatch
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

# Patterns for paths within the folder. As on the Hub, a * matches a slash too.
OF_A_TOKENIZER = (
    *("tokenizer*", "*.model", "*.spm", "*.tiktoken", "vocab.*", "merges.txt", "normalizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "*processor_config.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
# The folders with a number are those of sentence-transformers' modules.
OF_A_CONFIG = (*OF_A_TOKENIZER, "*.json", "*.py", "[0-9]_*/*")
OTHER_FORMATS = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "consolidated*", "model.pt*"),
    *(
        "model.*.safetensors",
        "diffusion_pytorch_model.*.safetensors",
        "diffusion_pytorch_model*.bin",
    ),
    *("*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.mlmodel", "*.mlpackage/*", "*.nemo"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*"),
)
_OF_A_RUN = (
    *("weightsync.json", "resume/*", "SHA256SUMS", "MD5SUMS", "checkpoint-*/*", "global_step*/*"),
    *("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "trainer_state.json"),
)
_WEIGHTS = tuple(
    stem + suffix
    for stem in ("model", "diffusion_pytorch_model")
    for suffix in (".safetensors", "-*-of-*.safetensors", ".safetensors.index*.json")
)
_LARGEST_RECORDED = 64 << 20


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def all_in(folder: Path) -> dict[str, Path]:
    """Lists a folder's files, except hidden files, training state, and weights in any format."""
    shards = {"extra.safetensors"} if (folder / "weightsync.json").exists() else set()
    for index in folder.glob("*.safetensors.index.json"):
        shards.update(json.loads(index.read_bytes()).get("weight_map", {}).values())
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    unwanted = *_WEIGHTS, *OTHER_FORMATS, *_OF_A_RUN, ".*", "*/.*", "*__pycache__/*"
    return {n: path for n, path in found.items() if n not in shards and not _matches(n, unwanted)}


def matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """Lists only the files that match `patterns`, in which a * does not match a slash."""
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    files = {str(path.relative_to(folder)): path for path in found}
    unwanted = *_WEIGHTS, *OTHER_FORMATS, *_OF_A_RUN, ".*"
    return {name: path for name, path in files.items() if not _matches(name, unwanted)}


class FileCopier:
    """Copies files by posing as a tokenizer. Loading the real tokenizer might run its code."""

    def __init__(self, files: Mapping[str, Path], texts: Mapping[str, bytes]) -> None:
        """`texts` replace the files that have the same names."""
        self._texts = texts
        # Files from save_pretrained pass through memory and get a digest in the metadata. Large
        # files are copied afterwards.
        self._recorded = {name: path for name, path in files.items() if _is_small(name, path)}
        self._others = {name: path for name, path in files.items() if name not in self._recorded}

    def save_pretrained(self, folder: str) -> None:
        _copy(self._recorded, Path(folder))
        for name, text in self._texts.items():
            Path(folder, name).write_bytes(text)

    def copy_the_rest(self, folder: Path) -> None:
        _copy(self._others, folder)


def _is_small(name: str, path: Path) -> bool:
    is_plain = ".safetensors" not in name and name.isprintable()
    return is_plain and path.stat().st_size <= _LARGEST_RECORDED


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
