"""SGLang's real classes on CPU tensors. Its state is global, so each model is loaded in a fork of this process."""

import logging
import multiprocessing
import os
import traceback

import pytest
import torch
from loopback import meeting_in

# OpenMP hangs in the fork of a process that has started its threads.
torch.set_num_threads(1)
collect_ignore = ["gpu"]
ON_CPU = {"device": "cpu", "attention_backend": "torch_native"}


class Failed(Exception):
    """A rank raised an exception or exited. The message is its traceback."""


@pytest.fixture
def ranks(tmp_path):
    """Loads a model on each rank, and returns what `work(runner)` gives on each. `before` precedes loading.

    With `alone`, only the first rank is there, and its collectives do nothing.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import no_gpu
    import runners

    def run_rank(rank, folder, work, variables, before, alone, arguments):
        os.environ.update(variables, SGLANG_CPU_OMP_THREADS_BIND="|".join("0" * arguments.get("tp_size", 1)))
        # The fork has lost torch's pool, which the loader's threads would race to make again.
        torch.set_num_threads(1)
        # pytest's handlers would keep what is logged before SGLang has set up its own.
        logging.getLogger().handlers.clear()
        try:
            no_gpu.prepare()
            if alone:
                no_gpu.do_without_other_ranks(arguments.get("tp_size", 1))
            before()
            with torch.no_grad():
                result = work(runners.load(folder, rank, **ON_CPU | arguments))
        except BaseException:
            result = Failed(traceback.format_exc())
        torch.save(result, tmp_path / f"rank{rank}.pt")

    def run(folder, work=lambda _: None, variables=(), before=lambda: None, alone=False, **arguments):
        variables = {"TILEHONE_SGLANG": "1"} | meeting_in(tmp_path) | dict(variables)
        fork, count = multiprocessing.get_context("fork"), 1 if alone else arguments.get("tp_size", 1)
        common = (folder, work, variables, before, alone, arguments)
        workers = [fork.Process(target=run_rank, args=(rank, *common)) for rank in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(300)
            worker.kill()
        assert [worker.exitcode for worker in workers] == [0] * count
        results = [torch.load(tmp_path / f"rank{rank}.pt", weights_only=False) for rank in range(count)]
        for result in results:
            if isinstance(result, Failed):
                raise result
        return results

    run.Failed = Failed
    return run
