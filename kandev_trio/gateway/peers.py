"""Which user is at the other end of a TCP connection. The socket does not say, so we look it up."""

import ipaddress
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

Address = tuple[str, int]


def is_own_user(client: Address, server: Address) -> bool:
    """Whether this user or root made the connection, on this machine. It blocks."""
    find = _in_kernel_tables if sys.platform == "linux" else _in_own_processes
    wanted = (_plain(client), _plain(server))
    # Root could read the token anyway, and relays the connections of WSL's browser.
    return any((_plain(near), _plain(far)) == wanted for near, far in find({os.getuid(), 0}))


def _in_kernel_tables(users: set[int]) -> Iterator[tuple[Address, Address]]:
    """Unlike a process's list of files, these also show the sockets of sshd and of sandboxes."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, near, far, _, _, _, _, user, _, inode, *_ = line.split()
                if int(user) in users and inode != "0":  # A closed socket is listed as root's.
                    yield _from_table(near), _from_table(far)


def _from_table(text: str) -> Address:
    """The host is printed in words of 32 bits, each in this machine's byte order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))), int(port, 16)


def _in_own_processes(users: set[int]) -> Iterator[tuple[Address, Address]]:
    for pid in psutil.pids():
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).uids().effective in users:
                found = process.net_connections("tcp")
                yield from ((each.laddr, each.raddr) for each in found if each.raddr)


def _plain(address: Address) -> Address:
    """An IPv6 socket shows an IPv4 address as `::ffff:127.0.0.1`."""
    host = ipaddress.ip_address(address[0])
    return str(getattr(host, "ipv4_mapped", None) or host), address[1]
