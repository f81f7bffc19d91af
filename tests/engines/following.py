"""A shared check that a real engine follows a store, with no trainer connected to it."""

import json

import outside
import weightsync
from stores import nudge


def assert_follows(versions, start, store, token=None):
    """`start` starts the engine, with the settings that it is given."""
    model = versions.trainer("full")
    flags = [f"--token={token}"] if token else []

    def status():
        return json.loads(outside.run("status", "--json", *flags, engine.url).stdout)[0]

    def assert_serves(step):
        outside.until(lambda: status().get("version") == step, 120)
        versions.assert_computes(engine, model)

    with weightsync.Publisher(model, store=store) as publisher:
        publisher.publish(1).wait()
        with start(WEIGHTSYNC_FOLLOW=store) as engine:
            assert_serves(1)
            whole = status()["totals"]["received_bytes"]
            for step in (2, 3):
                nudge(model, step)
                assert publisher.publish(step).wait().stored == "delta"
                assert_serves(step)
            assert status()["totals"]["received_bytes"] < 1.2 * whole
            assert outside.run("rollback", store).returncode == 0
            outside.until(lambda: status()["version"] == 2)
            versions.become(model, "b")
            publisher.publish(4)
            assert_serves(4)
            assert status()["follow"]["error"] is None
