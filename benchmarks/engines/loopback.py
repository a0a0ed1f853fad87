"""The environment of an engine that talks to nothing but this machine."""

import os
import uuid
from pathlib import Path

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


def environment(plug_in: bool) -> dict[str, str]:
    """This process's environment, on loopback and with the plug-in on or off."""
    return os.environ | LOOPBACK | {"TILEHONE_VLLM": str(int(plug_in))}


def meeting_in(folder: Path) -> dict[str, str]:
    """Has one SGLang's ranks meet in a new file. PyTorch's TCP store would listen on every interface."""
    return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder.resolve()}/ranks-{uuid.uuid4().hex}"}
