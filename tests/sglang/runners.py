"""SGLang's real model runner, in this process, as far as the end of loading."""

import os
from unittest import mock

from loopback import LOOPBACK

os.environ.update(LOOPBACK)

from sglang.benchmark import one_batch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import PortArgs, ServerArgs


class _Loaded(Exception):
    def __init__(self, runner):
        self.runner = runner


def _stop(runner):
    raise _Loaded(runner)


def load(folder, rank=0, **arguments):
    """The runner of one rank, with no KV cache. Plug-ins are found by their entry points, as in a server."""
    load_plugins()
    server = ServerArgs(model_path=str(folder), host="127.0.0.1", skip_tokenizer_init=True, **arguments)
    getattr(server, "resolve_once", lambda: None)()
    try:
        with mock.patch.object(ModelRunner, "alloc_memory_pool", _stop):
            one_batch.latency_test(server, PortArgs.init_new(server), None, 0, rank)
    except _Loaded as loaded:
        return loaded.runner
    raise AssertionError("SGLang no longer allocates its cache after loading")


def first(output):
    """SGLang's linear layers return their bias too."""
    return output[0] if isinstance(output, tuple) else output
