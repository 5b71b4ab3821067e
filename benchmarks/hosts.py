"""A fit on several hosts, behind slow links with TLS, one of which is cut off during a pass.

The hosts are network namespaces on this machine, so it needs root and iproute2. Stand-ins for
SLURM's commands start each job on a host of its own; all else is as on a real queue.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.datasets import sheet

import armillary as arm

HEAD, NETWORK = "armillary-head", "10.77.0"
QUEUE = {
    "sbatch": """n=$(($(grep -o 'Cluster-[0-9]*' "$1" | cut -d- -f2) + 1)); cp "$1" job-$n.sh
setsid ip netns exec armillary-$n bash job-$n.sh >job-$n.log 2>&1 &
echo "Submitted batch job $!" | tee -a submitted""",
    "squeue": "grep -o '[0-9]*' submitted",
    "scancel": 'kill -- -"$1" || true',
}
CLUSTER = """
kind = "slurm"
workers = {hosts}
[options]
cores = 1
memory = "2GB"
scheduler_options = {{host = "{network}.254"}}
"""


def run(line, namespace=HEAD):
    subprocess.run(["ip", "netns", "exec", namespace, *line.split()], check=True)


def wire(stack, n_hosts, rate):
    """Join the hosts to a bridge on the head node. This machine's own network is not touched."""
    for name in HEAD, *(f"armillary-{n}" for n in range(1, n_hosts + 1)):
        subprocess.run(["ip", "netns", "add", name], check=True)
        stack.callback(remove, name)
        run("ip link set lo up", name)
    run("ip link add switch up type bridge")
    run(f"ip address add {NETWORK}.254/24 dev switch")
    for n in range(1, n_hosts + 1):
        host = f"armillary-{n}"
        run(f"ip link add port{n} master switch up type veth peer name eth0 netns {host}")
        run(f"ip address add {NETWORK}.{n}/24 dev eth0", host)
        run("ip link set eth0 up", host)
        for device, namespace in (f"port{n}", HEAD), ("eth0", host):
            run(f"tc qdisc add dev {device} root tbf rate {rate} burst 32kb latency 1s", namespace)


def remove(namespace):
    left = subprocess.check_output(["ip", "netns", "pids", namespace], text=True).split()
    subprocess.run(["kill", "-KILL", *left], capture_output=True)
    subprocess.run(["ip", "netns", "delete", namespace], check=True)


def bytes_sent():
    ports = Path("/sys/class/net").glob("port*/statistics/[rt]x_bytes")
    return sum(int(port.read_text()) for port in ports)


def cut_off_a_busy_host(scheduler, after_tasks):
    """Unplug it without closing its connections, as a failed switch port would."""
    while True:
        busy = [worker.host for worker in list(scheduler.workers.values()) if worker.processing]
        if busy and scheduler.n_tasks >= after_tasks:
            return run(f"ip link set port{busy[0].rpartition('.')[2]} nomaster")
        time.sleep(0.002)


def on_head_node(options):
    store = arm.ingest(pd.DataFrame(sheet(options.rows)).add_prefix("x"), "sheet.zarr")
    model = arm.SOM(features="*", grid=(32, 32), algorithm="batch", max_iter=options.passes, tol=0)
    alone = model.fit(store).nodes_
    Path("hosts.toml").write_text(CLUSTER.format(hosts=options.hosts, network=NETWORK))
    with arm.connect("hosts.toml") as client:
        client.wait_for_workers(options.hosts, timeout=120)
        scheduler, n_tasks = client.cluster.scheduler, 0
        print(*scheduler.workers)
        for case in "first fit", "all hosts", "one cut off":
            began, sent, before = time.perf_counter(), bytes_sent(), scheduler.n_tasks
            if case == "one cut off":
                arguments = scheduler, before + n_tasks // 2
                threading.Thread(target=cut_off_a_busy_host, args=arguments, daemon=True).start()
            is_same = np.array_equal(model.fit(store).nodes_, alone)
            n_tasks = scheduler.n_tasks - before
            print(
                f"{case}: {time.perf_counter() - began:.1f} s, {len(scheduler.workers)} workers, "
                f"{(bytes_sent() - sent) / 1e6:.0f} MB on the links, same bits: {is_same}",
                flush=True,
            )
        began = time.perf_counter()
    print(f"Closed in {time.perf_counter() - began:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="100mbit", help="of each link, each way")
    parser.add_argument("--rows", type=int, default=2**21)
    parser.add_argument("--passes", type=int, default=10)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return on_head_node(options)
    if os.geteuid():
        return print("Skipped: only root can make network namespaces.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, script in QUEUE.items():
            (folder / name).write_text(f"#!/bin/bash\n{script}\n")
            (folder / name).chmod(0o700)
        wire(stack, options.hosts, options.rate)
        paths = {"PATH": folder, "PYTHONPATH": Path(__file__).parents[1]}
        variables = {name: f"{path}:{os.environ.get(name, '')}" for name, path in paths.items()}
        inside = [sys.executable, "-m", "benchmarks.hosts", "--inside", *sys.argv[1:]]
        command = ["ip", "netns", "exec", HEAD, *inside]
        subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()
