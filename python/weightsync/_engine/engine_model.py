"""The one interface through which the C++ core reads and updates an engine's model."""

from weightsync import _native


class EngineModel:
    """The Python side of EngineModel in server_side/swap/slots.h. The binding reads it by name.

    It has two implementations. `Slots` exposes tensors for the core to write, and a `Loader` takes
    each version through the engine's own code. Each documents the further methods that the core
    calls on it.
    """

    manifest: list[_native.TensorInfo]
    regions: list[_native.Region]
    """For each entry of the manifest, the part of the full tensor that this worker holds."""
    load_rules = _native.LoadRules("", (), (), (), False)
    conversions: _native.Conversions | None = None
    config: _native.Config | None = None
    swap = "copy"
    can_flip = False
    is_loader = False

    @property
    def has_pause_hooks(self) -> bool:
        """Whether the subclass overrides `pause` or `end`. The core calls them only then."""
        return (type(self).pause, type(self).end) != (EngineModel.pause, EngineModel.end)

    def pause(self, in_flight: _native.InFlight, deadline: _native.Deadline) -> None:
        """Stops the engine's scheduler within `seconds`, before the weights change."""

    def end(self) -> None:
        """Ends an update, even one that has failed or never paused. The engine may then resume."""
