import contextlib
from unittest import mock

from weightsync._model.walk import Walk


@contextlib.contextmanager
def counted_walks():
    """Yields a list, to which each walk of a model adds that model."""
    walked, start = [], Walk.__init__

    def counted(walk, model, *arguments, **options):
        walked.append(model)
        start(walk, model, *arguments, **options)

    with mock.patch.object(Walk, "__init__", counted):
        yield walked
