"""A real S3 server on loopback, with explicit credentials, so that no client looks for others."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import unittest.mock
import uuid

import s3fs

from namespaces import until


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextlib.contextmanager
def running(folder):
    """Gives a file system for the server, and puts its address and keys in the environment."""
    ports = iter(free_ports(8))
    command = [shutil.which("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3"]
    command += [
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=64",
        "-master.telemetry=false",
    ]
    for part in ("master", "volume", "filer", "s3"):
        port = next(ports)
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={next(ports)}"]
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex}
    within_a_prefix = [f"{action}:bucket/team/*" for action in ("Read", "Write", "List")]
    identities = [
        {
            "name": name,
            "credentials": [{"accessKey": name, "secretKey": keys["AWS_SECRET_ACCESS_KEY"]}],
            "actions": actions,
        }
        for name, actions in [("tester", ["Admin"]), ("limited", within_a_prefix)]
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command.append(f"-s3.config={folder / 's3.json'}")
    keys |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}

    def takes_files():
        assert server.poll() is None
        with contextlib.suppress(Exception), socket.create_connection(("127.0.0.1", port), 1):
            system.makedirs("bucket", exist_ok=True)
            system.pipe_file("bucket/probe", b"1")
            return True

    with (
        unittest.mock.patch.dict(os.environ, keys),
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        try:
            until(takes_files, "SeaweedFS", 120)
            yield system
        finally:
            server.kill()
