"""The broker behind `tilehone tune --ray`, which has Ray schedule and retry batches of shapes.

The command runs this file's text as `python -c TEXT ADDRESS DEVICE GPUS PROGRAM...`, so it imports nothing from the
package, and its functions reach the cluster by value. It speaks JSON lines with the command, which alone writes the
table. Each task starts `PROGRAM node DEVICE`, which has its own worker and survives bad candidates by itself.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any
from unittest import mock

RETRIES = 5
# Seconds to wait for a busy node's name once another has answered, and for a new node once the last is gone.
PATIENCE = 60.0
# The variables that mean the same on every machine.
FORWARDED = ("TILEHONE_DISABLE", "TILEHONE_LOG")
# With this off, Ray takes loopback for its address, and does not look for a route to the internet to find one.
MULTI_HOST = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

Json = dict[str, Any]


class ClusterError(Exception):
    """A reason to give up, fit for the user."""


@contextlib.contextmanager
def private_cluster() -> Iterator[Json]:
    """Keeps the Ray nodes that are started inside it to themselves, and gives the options to start them with.

    Enter it before Ray is imported, which reads the environment once.
    """
    os.environ.update({MULTI_HOST: "0", "RAY_USAGE_STATS_ENABLED": "0"})
    from ray._private import accelerators, node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise ClusterError("this Ray cannot be kept to loopback; start a cluster, and give --ray its address")

    def no_api_server(self: Any, **_: Any) -> None:
        self._webui_url = ""

    # Even with the dashboard and the statistics off, the API server asks the clouds' metadata services where it is.
    with mock.patch.object(node.Node, "start_api_server", no_api_server):
        # A count that is given is not detected, and detecting some accelerators asks those services too.
        absent = {name: 0 for name in accelerators.get_all_accelerator_resource_names() if name != "GPU"}
        yield {"include_dashboard": False, "resources": absent, "object_store_memory": 100 << 20}


def run_on_node(program: Sequence[str], device: str, env: dict[str, str], batch: Json | None) -> Iterator[Json]:
    """The Ray task: yields a batch's outcomes as they come, or with no batch, what this node's device is."""
    if device == "cuda":
        import ray

        # Ray can be told not to hide the other GPUs from a task.
        env = env | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids()))}
    if program[1:2] == ["-c"]:
        program = [sys.executable, *program[1:]]
    elif not os.path.exists(program[0]):
        program = ["tilehone"]
    wanted, count = ("Done", len(batch["jobs"])) if batch else ("Ready", 1)
    # It ends when its stdin closes, as it does if Ray kills this task.
    with subprocess.Popen(
        [*program, "node", device], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | env, text=True
    ) as node:
        assert node.stdin and node.stdout
        try:
            if batch:
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps(batch), file=node.stdin, flush=True)
            for event in (json.loads(line) for line in node.stdout if line.startswith('{"')):
                if "Lost" in event:
                    raise RuntimeError(event["Lost"])
                if wanted in event:
                    yield event
                    count -= 1
                    if count == 0:
                        return
            raise RuntimeError(f"`{' '.join(program)} node` ended early, with status {node.wait()}")
        finally:
            node.kill()


def reason(error: Exception) -> str:
    """The line that matters of a Ray error, which wraps the task's in a traceback."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


class Broker:
    """Hands work to the nodes that have a device."""

    def __init__(self, device: str, program: Sequence[str]) -> None:
        import ray

        if device == "auto":
            device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        self.resource = "GPU" if device == "cuda" else "CPU"
        # The CPU kernels use every core, so a task asks for enough of them that no node takes two.
        most = max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
        self.amount = 1 if device == "cuda" else most // 2 + 1
        options: Json = {"num_gpus": 1, "num_cpus": 0} if device == "cuda" else {"num_cpus": self.amount}
        self.task: Any = ray.remote(**options)(run_on_node)
        self.arguments = (list(program), device, {name: os.environ[name] for name in FORWARDED if name in os.environ})

    def nodes(self) -> dict[str, int]:
        """How many tasks each live node can run at once, if any."""
        import ray

        live = (node for node in ray.nodes() if node["Alive"])
        slots = {node["NodeID"]: int(node["Resources"].get(self.resource, 0)) // self.amount for node in live}
        return {node: count for node, count in slots.items() if count}

    def workers(self) -> list[Json]:
        """A `Ready` event per device."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        probes = {}
        for node, slots in self.nodes().items():
            task = self.task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            probes[task.remote(*self.arguments, None)] = slots
        if not probes:
            raise ClusterError(f"the Ray cluster has no {self.resource}; --device chooses between cpu and cuda")
        workers: list[Json] = []
        failure = "no node answered"
        while probes and (ready := ray.wait(list(probes), timeout=PATIENCE if workers else None)[0]):
            slots = probes.pop(ready[0])
            try:
                workers += [ray.get(next(ready[0]))] * slots
            except ray.exceptions.RayError as error:
                failure = reason(error)
                print(f"warning: a Ray node cannot tune: {failure}", file=sys.stderr)
        if not workers:
            raise ClusterError(f"no Ray node can tune ({failure}); each needs the same tilehone installed")
        return workers

    def outcomes(self, batches: Sequence[Json]) -> Iterator[Json]:
        """A `Done` event per job, as they come. A batch that fails for good does not stop the others."""
        import ray

        task = self.task.options(max_retries=RETRIES, retry_exceptions=True)
        running = [task.remote(*self.arguments, batch) for batch in batches]
        failures = []
        last_seen = time.monotonic()
        while running:
            ready = ray.wait(running, timeout=1.0)[0]
            if ready or self.nodes():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > PATIENCE:
                raise ClusterError(f"the Ray cluster has lost its last node with a free {self.resource}")
            for stream in ready:
                try:
                    yield ray.get(next(stream))
                except StopIteration:
                    running.remove(stream)
                except ray.exceptions.RayError as error:
                    running.remove(stream)
                    failures.append(reason(error))
        if failures:
            raise ClusterError(f"Ray gave up on {len(failures)} of {len(batches)} batches: {failures[0]}")


def connect(address: str, device: str, gpus: int) -> None:
    """Joins the cluster at `address`, or starts one with this machine's `gpus`."""
    quiet: Json = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        with private_cluster() as options:
            import ray

            ray.init("local", num_cpus=1, num_gpus=0 if device == "cpu" else gpus, **options, **quiet)
        return
    if address.rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]"):
        os.environ.setdefault(MULTI_HOST, "0")
    import ray

    ray.init(address, **quiet)


def read_requests(requests: "SimpleQueue[str]") -> None:
    """Passes stdin on, and when it closes ends this process: gracefully if that works, or else at once."""
    for line in open(sys.stdin.fileno(), closefd=False):  # noqa: SIM115
        requests.put(line)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(10)
    os._exit(1)


def send(event: object) -> None:
    """Writes an event on a line of its own."""
    print("\n" + json.dumps(event), flush=True)


def main(address: str, device: str, gpus: str, *program: str) -> None:
    """Serves one tuning."""
    requests: SimpleQueue[str] = SimpleQueue()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=read_requests, args=(requests,), daemon=True).start()
        connect(address, device, int(gpus))
        broker = Broker(device, program)
        for event in [*broker.workers(), "Assembled"]:
            send(event)
        for event in broker.outcomes(json.loads(requests.get())):
            send(event)
    except (BrokenPipeError, KeyboardInterrupt):
        pass
    except ModuleNotFoundError as error:
        advice = "run `pip install ray`, or set TILEHONE_PYTHON to a Python that has it"
        send({"Lost": f"--ray needs Ray, but {sys.executable} says: {error}; {advice}"})
    except ClusterError as error:
        send({"Lost": str(error)})
    except Exception as error:
        send({"Lost": f"Ray at {address}: {reason(error)}"})
    finally:
        # Ray's own exit handler takes a local cluster down, and is not to be interrupted.
        signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    main(*sys.argv[1:])
