"""Hosts for the tests: network namespaces joined by veth, with no route out."""

import itertools
import os
import shutil
import subprocess

import pytest

_serial = itertools.count()


class Host:
    def __init__(self):
        for tool, package in (("ip", "iproute2"), ("nft", "nftables")):
            if not shutil.which(tool):
                pytest.skip(f"{package} is not installed")
        self.name = f"rdma-test-{os.getpid()}-{next(_serial)}"
        if subprocess.run(["ip", "netns", "add", self.name], capture_output=True).returncode:
            pytest.skip("making a network namespace needs root")
        self.wrapper = ["ip", "netns", "exec", self.name]
        self.run("ip link set lo up")

    def run(self, script):
        subprocess.run([*self.wrapper, "sh", "-ec", script], check=True)

    def wire(self, other, device, ours, theirs):
        """Joins two hosts by a link that has the same name on both."""
        self.run(f"ip link add {device} type veth peer name {device} netns {other.name}")
        for host, address in ((self, ours), (other, theirs)):
            host.run(f"ip address add {address} dev {device} {'nodad' if ':' in address else ''}")
            host.run(f"ip link set {device} up")

    def filter(self, rule, hook="input", kind="filter", priority=0):
        chain = f"{kind}_{hook}"
        self.run("nft add table inet test")
        self.run(f"nft add chain inet test {chain} '{{ type {kind} hook {hook} priority {priority}; }}'")
        self.run(f"nft add rule inet test {chain} '{rule}'")

    def close(self):
        subprocess.run(["ip", "netns", "delete", self.name], check=True)
