import contextlib
import gc
import os
import signal

import hypothesis
import pytest

import ranks
import weightsync

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# With no credentials, an S3 client would ask the cloud's metadata service for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# NIXL then works without an RDMA card, and listens on loopback alone.
os.environ["UCX_NET_DEVICES"] = "lo"

# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Keeps the garbage collector from scanning the imported modules' objects again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    with ranks.forking():
        yield


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def receive(stack):
    """Starts a receiver on a free port, until the test ends."""

    def receive(model, **options):
        options = {"listen": "127.0.0.1:0"} | options
        return stack.enter_context(weightsync.Receiver(model, **options))

    return receive


@pytest.fixture
def publish_to(stack):
    """Opens a publisher. Closing it fails the test if a failure went unseen."""

    def publish_to(model, *receivers, **options):
        urls = [receiver.url for receiver in receivers]
        return stack.enter_context(weightsync.Publisher(model, engines=urls, **options))

    return publish_to


@pytest.fixture(params=["shm", "tcp", "rdma"])
def transport(request):
    return request.param


@pytest.fixture(params=["flip", "copy", "in_place"])
def swap(request):
    return request.param
