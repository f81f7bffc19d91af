"""Network namespaces that stand for hosts on one switch. Host n has the address 192.0.2.n."""

import json
import os
import subprocess

import pytest

from namespaces import ip

needs_namespaces = pytest.mark.skipif(
    os.environ.get("CONTAINERS") != "namespaces", reason="it makes namespaces"
)


def on(host):
    return ["ip", "netns", "exec", host]


def make_network(*hosts):
    """Numbers the hosts from 1."""
    subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True, timeout=60)
    ip("netns add switch")
    ip("-n switch link add name hub type bridge")
    ip("-n switch link set hub up")
    for number, host in enumerate(hosts, 1):
        add(host, number)


def add(host, number):
    ip(f"netns add {host}")
    ip(f"link add port{number} netns switch type veth peer name eth0 netns {host}")
    ip(f"-n switch link set port{number} master hub up")
    ip(f"-n {host} address add 192.0.2.{number}/24 dev eth0")
    ip(f"-n {host} link set eth0 address 02:00:00:00:00:{number:02x} up")
    ip(f"-n {host} link set lo up")


def drop(host, rule):
    """Drops the host's incoming and outgoing packets by `rule`. With no rule, drops none."""
    chains = (
        f"chain {hook}s {{ type filter hook {hook} priority 0; {rule} drop; }};"
        for hook in ("prerouting", "postrouting")
    )
    rules = f"flush ruleset\ntable inet test {{ {' '.join(chains) if rule else ''} }}"
    subprocess.run([*on(host), "nft", "-f", "-"], input=rules, text=True, check=True, timeout=60)


def traffic(host, link="eth0"):
    """The bytes that the host has received and sent, with all headers."""
    shown = subprocess.check_output(
        ["ip", "-n", host, "-s", "-j", "link", "show", link], timeout=60
    )
    counters = json.loads(shown)[0]["stats64"]
    return counters["rx"]["bytes"], counters["tx"]["bytes"]
