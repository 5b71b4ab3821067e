"""What a pass costs the driver and its scheduler, with many workers and tasks that cost nothing.

The workers are Dask's own, each with its TLS connections, but many share a process, to fit.
"""

import argparse
import asyncio
import logging
import multiprocessing
import resource
import time

import dask
import numpy as np
from distributed import Client, LocalCluster, Worker

from armillary.parallel.blocks import Blocks
from armillary.parallel.lazy import lazy_column

BLOCKS = 38_147  # of 10¹⁰ rows
PARAMETER_BYTES, SUM_BYTES = 463_000, 189_000  # of a SOM of 32×32 nodes and 21 features
WORKERS_A_PROCESS = 250
# Idle workers would otherwise use up this machine's few cores in watching themselves.
UNWATCHED = {
    "distributed.admin.tick.interval": "60s",
    "distributed.admin.tick.cycle": "60s",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.worker.profile.enabled": False,
}


def serve(address, security, count):
    async def start():
        settings = {"nthreads": 1, "memory_limit": 0, "dashboard_address": "127.0.0.1:0"}
        workers = [await Worker(address, security=security, **settings) for _ in range(count)]
        await asyncio.gather(*(worker.finished() for worker in workers))

    logging.disable(logging.ERROR)
    with dask.config.set(UNWATCHED):
        asyncio.run(start())


def no_work(parameters, block):
    return np.ones(SUM_BYTES // 8)


def passes(n_workers, repeats):
    """Yield the processor time of each pass, with the workers' heartbeats, and its wall time."""
    blocks = Blocks.of({"row": lazy_column(np.arange, (1,) * BLOCKS, np.empty(0, int), "row")})
    spawn = multiprocessing.get_context("spawn")
    cluster = LocalCluster(n_workers=0, security=True, dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster):
        for first in range(0, n_workers, WORKERS_A_PROCESS):
            count = min(WORKERS_A_PROCESS, n_workers - first)
            given = cluster.scheduler_address, cluster.security, count
            spawn.Process(target=serve, args=given, daemon=True).start()
        while len(cluster.scheduler.workers) < n_workers:  # asking the client would list them all
            time.sleep(1)
        for _ in range(repeats):
            cpu, wall = time.process_time(), time.perf_counter()
            total = blocks.reduce(no_work, np.random.default_rng().random(PARAMETER_BYTES // 8))
            assert total[0] == BLOCKS
            yield time.process_time() - cpu, time.perf_counter() - wall
        for process in multiprocessing.active_children():
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for n_workers in options.workers:
        for cpu, wall in passes(n_workers, options.repeats):
            print(f"{n_workers:,} workers: {cpu:.1f} CPU seconds in {wall:.0f} s", flush=True)


if __name__ == "__main__":
    main()
