"""The names and layouts that a model's tensors have in a checkpoint. Versions use the same."""

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch

from weightsync import _native
from weightsync._errors import Error, require_utf8
from weightsync._model.configs import outermost_configs
from weightsync._model.hf_layout.conversions import Move, Stored, stored_forms
from weightsync._model.module_kinds import (
    ModuleKind,
    classify,
    derives,
    is_diffusers,
    is_pretrained,
    own_class,
)
from weightsync._model.precision import kept_in_fp32
from weightsync._model.sharding import megatron
from weightsync._model.tensors import ADAPTER
from weightsync._model.user_wrappers import Wrapper
from weightsync._model.walk import Walk

Pattern = str | re.Pattern[str]
Renames = Mapping[str, str] | Iterable[tuple[Pattern, str]]
Skips = Pattern | Iterable[Pattern]

_HOLDERS = (
    ("lightning.pytorch", "LightningModule"),
    ("pytorch_lightning", "LightningModule"),
    ("composer.models", "ComposerModel"),
)
_PLAINLY_NAMED = re.compile(r"((?!weight).)*\bweight")
_ROUTERS = re.compile(r"(^|\.)(lm_head|gate|router|shared_expert_gate)$")


class Naming:
    """The user's `rename`, `skip` and `wrappers` rules.

    It caches the last Names that it built, as tracing a large model takes seconds.
    """

    prefix: str | None = None  # of the model within the module; None means that it is detected

    def __init__(
        self, rename: Renames, skip: Skips, wrappers: Iterable[Wrapper], is_engine: bool = False
    ) -> None:
        self.is_engine = is_engine
        self._renames = [_rule(rule) for rule in _listed("rename", _pairs(rename))]
        self._skips = [_compiled("skip", pattern) for pattern in _listed("skip", skip)]
        self.has_skips = bool(self._skips)
        self.unmatched = {pattern.pattern for pattern in self._skips}
        """The patterns of `skip` that have matched no name so far."""
        self.has_rules = bool(self._skips or self._renames)
        self.wrappers: list[Wrapper] = _listed("wrappers", wrappers)
        for wrapper in self.wrappers:
            if not isinstance(wrapper, Wrapper):
                raise Error(f"wrappers must be weightsync.Wrappers, not {wrapper!r}")
        self._last: tuple[object, Names] | None = None

    def with_same_rules(self) -> "Naming":
        """Returns a Naming with the same rules and its own cache, for another view of the model."""
        return Naming(self._renames, self._skips, self.wrappers, self.is_engine)

    def skips(self, name: str) -> bool:
        matching = [pattern.pattern for pattern in self._skips if pattern.search(name)]
        self.unmatched.difference_update(matching)
        return bool(matching)

    def renamed(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = pattern.sub(replacement, name)
        return name

    def of(self, walk: Walk) -> "Names":
        """Returns the walk's Names, from the cache if the model is unchanged."""
        key = [entry[0] for entry in walk.entries], walk.wrapped, _adapters_of(walk, self)
        if self._last is None or self._last[0] != key or not self._last[1].still_match(walk):
            self._last = key, self.build_names(walk)
        return self._last[1]

    def build_names(self, walk: Walk) -> "Names":
        """Builds the walk's Names without the cache."""
        return Names(walk, self)


class Names:
    """How one model's tensors are stored. `renamed`, `moves` and `skipped` use in-memory names."""

    def __init__(self, walk: Walk, naming: Naming) -> None:
        shapes = {name: value.shape for name, value, role, _ in walk.entries if role != ADAPTER}
        self.skipped = {entry[0] for entry in walk.entries if naming.skips(entry[0])}
        kept = {name: shape for name, shape in shapes.items() if name not in self.skipped}
        self.prefix = _prefix_of_model(walk, list(kept)) if naming.prefix is None else naming.prefix
        self.model: Any = walk.modules.get(self.prefix)
        self.config_owners = outermost_configs(walk.modules)
        self.is_converted = walk.stored is not None
        megatron.require_unsplit(walk.modules.values())
        self.altered_names = [p[:-1] for p in walk.skipped if p.startswith(self.prefix)]
        """The model's tensors and modules that the user's rules skip or rename."""
        self.altered_names += sorted(name for name in self.skipped if name.startswith(self.prefix))
        self.renamed: dict[str, str] = {}
        self.moves: dict[str, list[Move]] = {}
        forms = self._stored_forms(walk, kept)
        for name, *_ in walk.entries:
            if name not in self.skipped:
                self._add(name, forms.get(name, name.removeprefix(self.prefix)), naming)
        self._shapes = {name: shapes[name] for name in self.moves}
        self.native = _native.Conversions(json.dumps(self._table(walk, naming)))

    def still_match(self, walk: Walk) -> bool:
        has_same_owners = outermost_configs(walk.modules) == self.config_owners
        return (
            has_same_owners
            and walk.modules.get(self.prefix) is self.model
            and (
                not self._shapes
                or all(self._shapes.get(e[0], e[1].shape) == e[1].shape for e in walk.entries)
            )
        )

    def stored_names(self, name: str) -> list[str]:
        if name in self.moves:
            return [move.name for move in self.moves[name]]
        return [] if name in self.skipped else [self.renamed.get(name, name)]

    def _stored_forms(self, walk: Walk, shapes: Mapping[str, Sequence[int]]) -> dict[str, Stored]:
        if walk.stored:
            return dict(walk.stored.forms)
        if not is_pretrained(self.model):
            return {}
        modules = {name[:-1]: module for name, module in self._within(walk.modules).items()}
        # transformers quantises a Conv1D as a linear layer, with its weight transposed.
        transposed = {
            f"{name}.weight"
            for name, module in modules.items()
            if getattr(module.__dict__.get("source_cls"), "__name__", "") == "Conv1D"
            and walk.merges
        }
        forms = stored_forms(modules, self._within(shapes), transposed)
        return {self.prefix + name: form for name, form in forms.items()}

    def _within(self, table: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self.prefix
        return {
            name[len(prefix) :]: each for name, each in table.items() if name.startswith(prefix)
        }

    def _add(self, name: str, form: Stored, naming: Naming) -> None:
        own = [form] if isinstance(form, str) else [move.name for move in form]
        if name.startswith(self.prefix):
            self.altered_names += [
                each for each in own if naming.skips(each) or naming.renamed(each) != each
            ]
        if isinstance(form, str):
            if naming.skips(form):
                self.skipped.add(name)
            elif (stored := naming.renamed(form)) != name:
                self.renamed[name] = stored
        elif moves := [move for move in form if not naming.skips(move.name)]:
            self.moves[name] = [move._replace(name=naming.renamed(move.name)) for move in moves]
        else:
            self.skipped.add(name)

    def _in_fp32(self, walk: Walk) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for prefix, model in self.config_owners.items():
            if is_pretrained(model) or is_diffusers(model):
                own = (e[0][len(prefix) :] for e in walk.entries if e[0].startswith(prefix))
                for dtype, names in kept_in_fp32(model, own).items():
                    found.setdefault(dtype, []).extend(prefix + name for name in names)
        return found

    def stored_linears(self, walk: Walk, naming: Naming, in_fp32: Container[str]) -> Iterable[str]:
        """Yields the linear weights whose FP8 scales transformers can find by their names."""
        if walk.stored:
            own = {each for name, *_ in walk.entries for each in self.stored_names(name)}
            yield from filter(own.__contains__, map(naming.renamed, walk.stored.linears))
            return
        for name in _linears(walk):
            is_stack = not name.endswith("weight")
            if is_stack == (name in self.moves) and name not in in_fp32:
                names = self.stored_names(name)
                if all(_PLAINLY_NAMED.fullmatch(each) for each in names):
                    yield from names

    def _table(self, walk: Walk, naming: Naming) -> dict[str, Any]:
        """Returns the JSON form of Conversions in sync/model/conversions.h."""
        in_fp32 = {} if naming.is_engine else self._in_fp32(walk)  # slots have their own dtypes
        rearranged = {
            name: {"shape": self._shapes[name], "moves": [(*m[:2], *m.part[1:]) for m in moves]}
            for name, moves in self.moves.items()
        }
        return {
            "holder": "module" if walk.modules else "dict",
            "renamed": self.renamed,
            "rearranged": rearranged,
            "linears": list(self.stored_linears(walk, naming, set(in_fp32.get("BF16", ())))),
            "in_fp32": in_fp32,
            "adapters": _adapters_of(walk, naming),
            "wrappers": {name[:-1]: text for name, text in self._within(walk.wrapped).items()},
        }


def _adapters_of(walk: Walk, naming: Naming) -> list[str]:
    """Returns Conversions::adapters: a trainer's unmerged adapter, or an engine's inactive ones."""
    if walk.merges:
        return []
    return sorted(walk.inactive_adapters() if naming.is_engine else walk.adapters)


def _prefix_of_model(walk: Walk, names: list[str]) -> str:
    """Returns the model's prefix if the root only holds it, as a LightningModule does."""
    root = walk.modules.get("")
    if root is None or is_pretrained(root):
        return ""
    found: list[str] = []
    for prefix, module in walk.modules.items():
        is_outermost = is_pretrained(module) and not prefix.startswith(tuple(found))
        if is_outermost and any(name.startswith(prefix) for name in names):
            found.append(prefix)
    is_holder = any(derives(type(root), *holder) for holder in _HOLDERS)
    if len(found) == 1 and is_holder:
        return found[0]
    if is_holder and not found:
        found = list({name.partition(".")[0] + "." for name in names})
    return found[0] if len(found) == 1 and all(n.startswith(found[0]) for n in names) else ""


def _linears(walk: Walk) -> Iterable[str]:
    """Yields the weights that engines run in FP8: linear layers other than heads and routers."""
    heads = [m.get_output_embeddings() for m in walk.modules.values() if is_pretrained(m)]
    heads = [inner for head in heads if head is not None for inner in head.modules()]
    for prefix, module in walk.modules.items():
        cls = own_class(type(module))
        if cls is torch.nn.Linear or classify(cls)[0] is ModuleKind.QUANTISED:
            is_linear = module.__dict__.get("source_cls", torch.nn.Linear) is torch.nn.Linear
            is_wanted = module not in heads and not _ROUTERS.search(prefix[:-1])
            if issubclass(cls, torch.nn.Linear) and is_linear and is_wanted:
                yield f"{prefix}weight"
        elif prefix.endswith(".experts.") and not getattr(module, "is_transposed", False):
            yield from (prefix + name for name in ("gate_up_proj", "up_proj", "down_proj"))


def refuse_unmatched(patterns: Iterable[str]) -> None:
    for pattern in sorted(patterns):
        raise Error(
            f"{pattern!r} in skip matches no tensor or module of the model. Correct it, or leave "
            "it out"
        )


def _pairs(rename: Renames) -> Any:
    return rename.items() if isinstance(rename, Mapping) else rename


def _listed(option: str, given: Any) -> list[Any]:
    if isinstance(given, str | re.Pattern | Wrapper):
        return [given]
    if not isinstance(given, Iterable):
        raise Error(f"{option} must be a list, not {given!r}")
    return list(given)


def _compiled(option: str, pattern: Any) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.search("")
    except (re.error, TypeError) as error:
        raise Error(f"{pattern!r} in {option} is not a regular expression: {error}") from None
    return compiled


def _rule(rule: Any) -> tuple[re.Pattern[str], str]:
    if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[1], str)):
        raise Error(f"a rename rule is a pattern and its replacement, not {rule!r}")
    pattern = _compiled("rename", rule[0])
    require_utf8("a replacement in rename", rule[1])
    try:
        pattern.sub(rule[1], "")
    except (re.error, IndexError) as error:
        raise Error(f"{rule[1]!r} in rename cannot replace {rule[0]!r}: {error}") from None
    return pattern, rule[1]
