"""`monarch-rdma doctor`: what this host has, which route each kind of peer gets, and how to do better."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from .. import __version__, _native, get_rdma_backend
from . import host, probe

_PEERS = {
    "on this host": (),
    "elsewhere, with an RDMA device": ("MEMORY_TRANSPORT",),
    "elsewhere, without one": ("MEMORY_TRANSPORT", "IBVERBS"),
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if some kind of peer has no route."
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=main)


def main(arguments: argparse.Namespace) -> int:
    report = examine()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return int(bool(report["error"]) or not all(peer["route"] for peer in report["peers"]))


def examine() -> dict[str, Any]:
    report: dict[str, Any] = {
        "version": __version__,
        "backend": "none",
        "error": None,
        "settings": {name: value for name, value in os.environ.items() if name.startswith("MONARCH_RDMA_")},
        "ports": host.ports(),
        "ibverbs": [],
        "nccl": [],
        "gpu": {"devices": [], "error": None} | host.peer_memory(),
        "locked_memory_limit": host.locked_memory(),
        "yama_ptrace_scope": host.yama(),
        "huge_pages": host.huge_pages(),
        "addresses": [],
        "peers": [],
    }
    try:
        core = _native.load()
    except (ImportError, ValueError) as error:
        return report | {"error": str(error), "advice": []}
    report["backend"] = get_rdma_backend()
    for line in core.Devices():
        report["nccl" if line.startswith("NCCL_") else "ibverbs"].append(line)
    report["gpu"] |= core.GPUs()
    with probe.owner() as owner:
        report |= {"error": owner.get("error"), "addresses": owner.get("addresses") or []}
        if "handle" in owner:
            report["peers"] = [{"peer": peer} | probe.route(owner["handle"], *off) for peer, off in _PEERS.items()]
    return report | {"advice": [{"problem": problem, "fix": fix} for problem, fix in advice(report)]}


def advice(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each problem, and what to type."""
    said = " ".join([report["error"] or "", *(peer["why"] for peer in report["peers"][:2])])
    if "refused process_vm" in said:
        problem = "The kernel refuses direct copies, so tensors not from shared_empty() are copied twice on this host."
        if report["yama_ptrace_scope"] in (1, 2):
            yield (
                f"{problem} The fix lets a user's processes debug each other.",
                "sudo sysctl kernel.yama.ptrace_scope=0",
            )
        else:
            yield f"{problem} In a container, allow them.", "docker run --cap-add SYS_PTRACE ..."
    for name in ("DISABLE_MEMORY_TRANSPORT", "DISABLE_IBVERBS", "ALLOW_TCP_FALLBACK"):
        value = report["settings"].get(variable := f"MONARCH_RDMA_{name}", "").strip().lower()
        if value and (value in ("0", "false", "f", "no", "n", "off")) == name.startswith("ALLOW"):
            yield f"{variable} rules out a route.", f"unset {variable}"
    if report["huge_pages"] == "never":
        yield (
            "Huge pages are off. With them, long reads into new tensors go about twice as fast, "
            "and repeated ones on this host 1.2 to 1.6 times.",
            "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled",
        )
    if report["ports"]:
        yield from _device_advice(report)
    if report["peers"] and all(address.startswith(("127.", "[::1]")) for address in report["addresses"]):
        if "MONARCH_RDMA_HOST" in report["settings"]:
            yield "Other hosts cannot reach a loopback address.", "unset MONARCH_RDMA_HOST"
        else:
            yield "No interface but loopback is up, so other hosts cannot reach this one.", "ip -brief address"


def _device_advice(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if not any(port["device"] in line for port in report["ports"] for line in report["ibverbs"]):
        if os.path.isdir("/dev/infiniband"):
            yield "libibverbs, or its driver for the device, is missing.", "sudo apt install ibverbs-providers"
        else:
            yield (
                "/dev/infiniband is missing. A container needs --device /dev/infiniband.",
                "sudo modprobe ib_uverbs",
            )
    for port in report["ports"]:
        if port["state"] != "ACTIVE":
            cure = "Check its cable, and " + ("its interface." if port["link"] == "Ethernet" else "the subnet manager.")
            name = f"{port['device']}/{port['port']}"
            yield f"{name} is {port['state']}. {cure}", f"rdma link show {name}"
    gpu = report["gpu"]
    if not gpu["nvidia_peermem"] and not all(device["dma_buf"] for device in gpu["devices"]):
        yield "A GPU has no dma-buf, so its transfers to other hosts are staged.", "sudo modprobe nvidia_peermem"
    if (limit := report["locked_memory_limit"]) is not None and limit < os.sysconf("SC_PHYS_PAGES") * 1024:
        yield (
            f"A device can use only {limit >> 10} KiB at once. A container needs --ulimit memlock=-1.",
            "ulimit -l unlimited",
        )


def _gpu_lines(gpu: dict[str, Any]) -> Iterator[str]:
    said = {True: "yes", False: "no"}
    yield "\nGPUs"
    for ordinal, device in enumerate(gpu["devices"]):
        yield f"  {ordinal}: {device['name']} at {device['pci_address']}, dma-buf {said[device['dma_buf']]}"
    if gpu["error"]:
        yield f"  {gpu['error']}"
    yield f"  nvidia_peermem {said[gpu['nvidia_peermem']]}, PeerMappingOverride {said[gpu['peer_mapping_override']]}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    limit, scope = report["locked_memory_limit"], report["yama_ptrace_scope"]
    yield f"monarch_rdma {report['version']}, backend {report['backend']}"
    yield from (f"  {name}={value}" for name, value in report["settings"].items())
    yield from (f"  {line}" for line in report["nccl"])
    yield "\nRDMA devices"
    for port in report["ports"]:
        yield f"  {port['device']} port {port['port']}: {port['state']}, {port['link']}, {port['rate']}"
        yield from (f"    GID {g['index']}: {g['gid']} {g['type']} {g['interface']}".rstrip() for g in port["gids"])
    yield from (f"  {line}" for line in report["ibverbs"])
    yield from _gpu_lines(report["gpu"])
    yield f"\nLocked memory  {'unlimited' if limit is None else f'{limit >> 10} KiB'}"
    yield f"Yama           {'not in this kernel' if scope is None else f'ptrace_scope {scope}'}"
    yield f"Huge pages     {report['huge_pages'] or 'not in this kernel'}"
    yield f"Addresses      {', '.join(report['addresses']) or 'none'}"
    if report["error"]:
        yield f"\nNo transfer can work: {report['error']}"
    else:
        yield "\nRoutes, each tried between two processes here. Another network namespace counts as elsewhere."
    for peer in report["peers"]:
        yield f"  a peer {peer['peer']}: {peer['route'] or 'NONE'}"
        yield from (f"    {reason}" for reason in peer["why"].split("; ") if reason)
    for item in report["advice"]:
        yield f"\n{item['problem']}\n  $ {item['fix']}"
