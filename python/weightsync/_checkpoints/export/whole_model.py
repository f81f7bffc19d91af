"""Makes an export load as the model that it came from, whatever the engines are sent.

`skip` and `rename` adapt a model to its engines. In an export they do not apply to the tensors that
from_pretrained looks for. A model that is nested in another module is exported under its own names.
"""

import contextlib
import math
import re

from weightsync._checkpoints.ranks import Ranks
from weightsync._errors import Error
from weightsync._model.describe import Model
from weightsync._model.frameworks import has_modules, walk_of
from weightsync._model.hf_layout.names import Naming
from weightsync._model.module_kinds import is_diffusers, is_pretrained, own_class
from weightsync._model.on_meta import built_from
from weightsync._model.peft.adapters import Choice
from weightsync._model.walk import Walk

# The prefix for a tensor outside the model, if the model also has a tensor of that name.
EXTRA_PREFIX = "extra."
_OF_AN_ADAPTER = re.compile(r"(?<=\.)(base_layer\.)*(lora_|token_adapter\.|(trainable_)?token).*")


def is_loadable(module: object) -> bool:
    return is_pretrained(module) or is_diffusers(module)


def prefix_of_model(walk: Walk, naming: Naming) -> str | None:
    """Returns the prefix of the submodule that from_pretrained can load, or None.

    There must be exactly one such submodule, and it must have most of the elements.
    """
    if is_loadable(walk.modules.get("")):
        return ""
    sizes = {e[0]: math.prod(e[1].shape) for e in walk.entries if not naming.skips(e[0])}
    found: dict[str, int] = {}
    for prefix, module in walk.modules.items():
        if is_loadable(module) and not prefix.startswith(tuple(found)):
            found[prefix] = sum(size for name, size in sizes.items() if name.startswith(prefix))
    found = {prefix: size for prefix, size in found.items() if size}
    is_only = len(found) == 1 and 2 * sum(found.values()) > sum(sizes.values())
    return next(iter(found)) if is_only else None


class ExportNaming(Naming):
    """Applies the user's naming rules to all tensors except those of the model at `prefix`."""

    def __init__(self, rules: Naming, prefix: str, walk: Walk) -> None:
        """`walk` covers only the model at `prefix`."""
        super().__init__((), (), rules.wrappers)
        self.rules, self.prefix, self.has_skips = rules, prefix, rules.has_skips
        names = Naming((), (), ()).build_names(walk)
        self.stored = {each for name, *_ in walk.entries for each in names.stored_names(name)}
        own = (prefix + name.removeprefix(names.prefix) for name, *_ in walk.entries)
        self._protected = self.stored | {
            name[: end.end()] for name in own for end in re.finditer(r"\.|$", name)
        }

    def protects(self, name: str) -> bool:
        return name in self._protected or _OF_AN_ADAPTER.sub("", name) in self._protected

    def skips(self, name: str) -> bool:
        return self.rules.skips(name) and not self.protects(name)

    def renamed(self, name: str) -> str:
        return name if self.protects(name) else self.rules.renamed(name)


def export_walk(model: Model, adapter: Choice, naming: Naming, merges: bool) -> Walk:
    """Walks the model, and renames outside tensors whose names the exported model has too."""
    walk = walk_of(model, adapter, naming, merges)
    if isinstance(naming, ExportNaming) and naming.prefix:
        taken = {name for name in naming.stored if not name.startswith(naming.prefix)}
        walk.entries = [
            (EXTRA_PREFIX + entry[0], *entry[1:]) if entry[0] in taken else entry
            for entry in walk.entries
            if not (entry[0] in taken and naming.rules.skips(entry[0]))
        ]
    return walk


def export_naming(model: Model, adapter: Choice, rules: Naming, ranks: Ranks) -> Naming | None:
    """Collective. Returns the export's naming, or None if the engines' names will do."""
    made: list[ExportNaming] = []

    def look() -> tuple[str | None, bool]:
        """Returns the model's prefix, and whether this rank exports other names than it sends."""
        # The publisher raises the same error later, when it describes the model.
        with contextlib.suppress(Error):
            walk = walk_of(model, adapter, rules)
            prefix = prefix_of_model(walk, rules)
            if prefix is None or not (prefix or rules.has_rules):
                return prefix, False
            made.append(ExportNaming(rules, prefix, _walk_of_class(model, rules, walk, prefix)))
            names = rules.of(walk)
            changed = (each + end for each in names.altered_names for end in ("", "."))
            return prefix, names.prefix != prefix or any(map(made[0].protects, changed))
        return None, False

    answers = ranks.run_on_all(look if has_modules(model) else lambda: (None, False))
    is_agreed = len({prefix for prefix, _ in answers}) == 1
    return made[0] if is_agreed and any(differs for _, differs in answers) else None


def _walk_of_class(model: Model, rules: Naming, walk: Walk, prefix: str) -> Walk:
    """Walks the tensors that the model's class defines, without those that a user has added."""
    inner = walk.modules[prefix]
    if rules.has_rules:
        with contextlib.suppress(Exception):  # its constructor may take more than a config
            built = built_from(inner.config, own_class(type(inner)))
            built._weight_conversions = getattr(inner, "_weight_conversions", None)
            return Walk(built)
    outside = [f"^{re.escape(name)}" for name in walk.skipped if not name.startswith(prefix)]
    own = Walk(model, None, Naming((), outside, rules.wrappers))
    own.entries = [(n.removeprefix(prefix), *e) for n, *e in own.entries if n.startswith(prefix)]  # type: ignore[misc]
    own.modules = {
        n.removeprefix(prefix): m for n, m in own.modules.items() if n.startswith(prefix)
    }
    return own
