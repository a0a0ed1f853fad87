"""The environment of an engine that talks to nothing but this machine."""

import os

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


def environment(plug_in: bool) -> dict[str, str]:
    """This process's environment, on loopback and with the plug-in on or off."""
    return os.environ | LOOPBACK | {"TILEHONE_VLLM": str(int(plug_in))}
