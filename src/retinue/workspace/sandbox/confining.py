"""Holding a command to its plan: bubblewrap on Linux, sandbox-exec on macOS."""

import json
import os
import platform
import shutil
import struct
import subprocess
import sys
from collections.abc import Sequence
from functools import cache

from retinue.definitions.discovery import is_inside
from retinue.workspace.sandbox.plan import EMPTIED, Plan, home_folders

_SYSTEM_CALLS = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
"""For each machine: its audit number, `socket` and `socketpair`."""


def wrap(plan: Plan, network: bool, folder: str) -> tuple[list[str], list[int]]:
    """The words that go before a command, and the descriptors that they refer to."""
    if sys.platform == "darwin":
        return ["/usr/bin/sandbox-exec", "-p", _seatbelt_profile(plan, network)], []
    emptied = [path for path in sorted({*EMPTIED, *home_folders()}) if os.path.isdir(path)]
    mounts = {os.path.realpath(path): ["--tmpfs"] for path in emptied}
    resolver = [os.path.realpath("/etc/resolv.conf")] if network else []
    for path in [*plan.readable, *resolver]:
        if any(is_inside(path, e) for e in emptied) and not any(
            is_inside(path, w) for w in plan.writable
        ):
            mounts.setdefault(path, ["--ro-bind-try", path])
    mounts |= {path: ["--bind-try", path] for path in plan.writable}
    shielded = [
        p for p in (*plan.read_only, *plan.hidden) if os.path.exists(p) and not os.path.islink(p)
    ]
    for path in shielded:  # A folder that is a mount cannot be renamed to get round the shield.
        while any(is_inside(path := os.path.dirname(path), w) and path != w for w in plan.writable):
            if not any(is_inside(path, other) for other in shielded):
                mounts.setdefault(path, ["--bind", path])
    hidden = set(plan.hidden)
    for path in shielded:
        if path not in hidden:
            mounts[path] = ["--ro-bind", path]
        else:
            mounts[path] = ["--tmpfs"] if os.path.isdir(path) else ["--ro-bind", os.devnull]
    program, writer = os.pipe()
    os.write(writer, _socket_filter())
    os.close(writer)
    words = [shutil.which("bwrap") or "bwrap", "--unshare-all"]
    if network:
        words.append("--share-net")
    words += ["--die-with-parent", "--cap-drop", "ALL", "--seccomp", str(program)]
    words += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    for path in sorted(mounts):  # Each folder before what is in it.
        words += [*mounts[path], path]
    for path in emptied:
        if "tmp" not in path.split("/")[-1] and mounts.get(path) == ["--tmpfs"]:
            words += ["--remount-ro", path]
    return [*words, "--chdir", folder, "--"], [program]


def _socket_filter() -> bytes:
    """A seccomp program that refuses Unix sockets, which connect even through a read-only mount."""
    machine, socket, socketpair = _SYSTEM_CALLS[platform.machine()]
    load = 0x20
    equal = 0x15
    at_least = 0x35
    mask = 0x54
    give = 0x06
    io_uring_setup = 425
    x32 = 0x40000000
    unix = 1
    vsock = 40
    datagram = 2
    program = [
        (load, 4, "", ""),
        (equal, machine, "", "refuse"),
        (load, 0, "", ""),
        (at_least, x32, "refuse", ""),
        (equal, io_uring_setup, "refuse", ""),
        (equal, socketpair, "pair", ""),
        (equal, socket, "", "allow"),
        (load, 16, "", ""),
        (equal, unix, "refuse", ""),
        (equal, vsock, "refuse", "allow"),
        (load, 24, "", ""),  # pair: one of datagrams could still send to a path.
        (mask, 0xE, "", ""),
        (equal, datagram, "refuse", ""),
        (give, 0x7FFF0000, "", ""),  # allow
        (give, 0x00050001, "", ""),  # refuse, with EPERM
    ]
    labels = {"pair": 10, "allow": 13, "refuse": 14}
    return b"".join(
        struct.pack("HBBI", code, *(labels.get(to, n + 1) - n - 1 for to in (yes, no)), value)
        for n, (code, value, yes, no) in enumerate(program)
    )


def _seatbelt_profile(plan: Plan, network: bool) -> str:
    """Build the sandbox-exec profile for a plan. Later rules beat earlier ones."""

    def paths(verb: str, listed: Sequence[str]) -> str:
        subpaths = " ".join(f"(subpath {json.dumps(p, ensure_ascii=False)})" for p in listed)
        return f"({verb} {subpaths})" if listed else ""

    return "\n".join([
        "(version 1) (allow default) (deny file-write* network* appleevent-send lsopen)",
        '(allow network* (remote ip "*:*") (local ip "*:*"))' if network else "",
        '(allow network-outbound (literal "/private/var/run/mDNSResponder"))' if network else "",
        paths("deny file-read-data", sorted(home_folders())),
        paths("allow file-read-data", [*plan.readable, *plan.writable]),
        paths("allow file-write*", [*plan.writable, "/dev", "/private/tmp"]),
        paths("deny file-write*", plan.read_only),
        paths("deny file-read* file-write*", plan.hidden),
    ])  # fmt: skip


@cache
def obstacle(search_path: str) -> str:
    """Why no sandbox can start here, or nothing if one can. Only trying tells."""
    if sys.platform != "darwin":
        if not shutil.which("bwrap", path=search_path):
            return "bubblewrap is not installed"
        if platform.machine() not in _SYSTEM_CALLS:
            return f"{platform.machine()} is not supported"
    words, descriptors = wrap(Plan([], []), False, "/")
    try:
        done = subprocess.run(
            [*words, "/bin/sh", "-c", ":"],
            capture_output=True,
            pass_fds=descriptors,
            env={},
            timeout=20,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return (
        done.stderr.decode(errors="replace").strip()[:200] or "it failed" if done.returncode else ""
    )
