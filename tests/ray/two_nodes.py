"""Runs a two-node Ray cluster on loopback: prints its address, kills a node on a line of input, and ends with stdin."""

import runpy
import sys
from pathlib import Path

BROKER = Path(__file__).resolve().parents[2] / "python" / "tilehone" / "_ray.py"


def main():
    with runpy.run_path(str(BROKER))["private_cluster"]() as options:
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, **options)
            # A node's environment reaches its tasks, so the second one's rows are of a CPU with two threads.
            second = cluster.add_node(num_cpus=1, env_vars={"TILEHONE_THREADS": "2"}, **options)
            print(cluster.address, flush=True)
            if sys.stdin.readline():
                cluster.remove_node(second, allow_graceful=False)
                print("killed", flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main()
