"""The templates for checkpoints' names and commit messages, such as "step-{step}"."""

import re
import string
from collections.abc import Mapping

from weightsync import _native
from weightsync._errors import CheckpointError, require_utf8

_OF_A_FLOAT = re.compile(r"(\.\d+|[eEfFgG%])$")


def check_template(template: str, metric: str | None) -> None:
    require_name(check_fields(template, metric, "name"))


def check_fields(template: str, metric: str | None, kind: str) -> str:
    """Refuses an unusable template, and returns an example of what it gives.

    Metric names are not known until a save, so any field with a float format counts as a metric.
    """
    try:
        fields = [(field, spec) for _, field, spec, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise _unusable(template, error, kind) from None
    for field, spec in fields:
        if field not in (None, "step", "epoch", metric) and not _OF_A_FLOAT.search(spec or ""):
            raise CheckpointError(
                f"the {kind} {template!r} has the unknown field {{{field}}}. A {kind} may have "
                "{step}, {epoch}, and metrics with the format of a float, such as {loss:.3f}"
            )
    return name_from(template, 1, 1, {field: 1.0 for field, _ in fields if field})


def name_from(template: str, step: int, epoch: float | None, metrics: Mapping[str, float]) -> str:
    fields = {**metrics, "step": step}
    if epoch is not None:
        fields["epoch"] = int(epoch) if epoch == int(epoch) else epoch
    try:
        return template.format_map(fields)
    except KeyError as error:
        raise CheckpointError(f"the name {template!r} needs {error}, which was not given") from None
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise _unusable(template, error) from None


def require_name(name: str) -> None:
    require_utf8("the name of a checkpoint", name, CheckpointError)
    _native.require_checkpoint_name(name)


def _unusable(template: str, error: Exception, kind: str = "name") -> CheckpointError:
    return CheckpointError(f"the {kind} {template!r} is no template: {error}")
