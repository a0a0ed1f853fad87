"""Where processes accept connections, by what /proc says."""

import os
from pathlib import Path

LOOPBACK_ADDRESSES = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


def listening_addresses(processes):
    """`processes` are folders in /proc."""
    sockets = set()
    for descriptor in (fd for process in processes for fd in process.glob("fd/*")):
        sockets.add(os.path.realpath(descriptor).rpartition("socket:")[2].strip("[]"))
    lines = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return {fields[1].split(":")[0] for fields in lines if fields[3] == "0A" and fields[9] in sockets}
