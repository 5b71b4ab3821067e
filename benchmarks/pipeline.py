"""The whole way, as users type it, on two workers of 2 GB: each step's time and peak memory."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ARMILLARY = (sys.executable, "-m", "armillary")
CLUSTER = 'kind = "local"\nworkers = 2\n[options]\nmemory_limit = "2 GB"\n'
DISK_BYTES_PER_ROW = 500
STEPS = {
    "simulate": "simulate --rows {rows} -o sky.zarr",
    "fit som": "fit som sky.zarr -o som.zarr {fit}",
    "fit gtm": "fit gtm sky.zarr -o gtm.zarr {fit}",
    "fit pps": "fit pps sky.zarr -o pps.zarr {fit}",
    "project": "project pps.zarr sky.zarr -o placed.zarr",
    "cluster": "cluster placed.zarr -o clustered.zarr",
    "report": "report clustered.zarr -o report.html",
    "export": "export clustered.zarr -o clustered.parquet",
}


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    driver_bytes: int
    worker_bytes: list[int]  # more than two if one was replaced


def peak_bytes(process):
    """Linux keeps each process's highest resident size, so no spike falls between two looks."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def measure(line, folder):
    """The cost of a command that starts two workers, or None if it failed."""
    began, peaks, busy = time.perf_counter(), {}, {}
    with (folder / "log.txt").open("w") as log:
        driver = psutil.Popen(line, cwd=folder, stdout=log, stderr=log)
    workers = {}
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):  # one has just ended
            if len(workers) < 2 or not all(worker.is_running() for worker in workers.values()):
                workers = {p.pid: p for p in driver.children() if "spawn_main" in str(p.cmdline())}
            for process in driver, *workers.values():
                peaks[process.pid] = peak_bytes(process)
                busy[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(0.1)
    if driver.returncode:
        print((folder / "log.txt").read_text(), flush=True)
        return None
    seconds = time.perf_counter() - began
    return Cost(seconds, sum(busy.values()), peaks.pop(driver.pid), list(peaks.values()))


def warm_up(folder, steps):
    """Compile the kernels, which would otherwise add to the first size's time and memory."""
    for name in steps:
        line = [*ARMILLARY, *STEPS[name].format(rows=5000, fit="--max-iter 2").split()]
        subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def run(rows, folder, steps, fit):
    (folder / "workers.toml").write_text(CLUSTER)
    commands = {name: STEPS[name].format(rows=rows, fit=fit).split() for name in steps}
    lines = {name: [*ARMILLARY, *words, "--on", "workers.toml"] for name, words in commands.items()}
    return show(rows, ((name, measure(line, folder)) for name, line in lines.items()), folder)


def show(rows, measured, folder):
    """Print each step's cost as it comes, and return those of the steps that succeeded."""
    print(f"\n{rows:>13,} rows  seconds  processor  driver, MB  workers, MB", flush=True)
    costs = {}
    for name, cost in measured:
        if cost:
            costs[name] = cost
            workers = " ".join(f"{size / 1e6:5.0f}" for size in cost.worker_bytes)
            times = f"{cost.seconds:8.1f} {cost.processor_seconds:10.1f}"
            print(f"{name:18} {times} {cost.driver_bytes / 1e6:11.0f}  {workers}", flush=True)
    written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    total = sum(cost.seconds for cost in costs.values())
    print(f"{'all':18} {total:8.1f}, and {written / 1e9:.1f} GB on disk", flush=True)
    return costs


def compare(rows, small, large):
    print(f"\n{rows[1] / rows[0]:7.3g} times the rows  time  driver  largest worker")
    for name in (name for name in small if name in large):
        before, after = small[name], large[name]
        print(
            f"{name:21} {after.seconds / before.seconds:6.2f} "
            f"{after.driver_bytes / before.driver_bytes:7.2f} "
            f"{max(after.worker_bytes) / max(before.worker_bytes):15.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e6, 1e7])
    parser.add_argument("--folder", help="for the outputs, which are removed after each size")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--fit", default="", help="options of the fits, as in --fit='--passes 1'")
    options = parser.parse_args()
    sizes, home = [int(rows) for rows in options.rows], options.folder or tempfile.gettempdir()
    Path(home).mkdir(parents=True, exist_ok=True)
    needed, free = max(sizes) * DISK_BYTES_PER_ROW, shutil.disk_usage(home).free
    if needed > free:
        sys.exit(f"{home} has {free / 1e9:.0f} GB free, and the outputs take {needed / 1e9:.0f}.")
    with tempfile.TemporaryDirectory(dir=home) as folder:
        warm_up(folder, options.steps)
    costs = []
    for rows in sizes:
        with tempfile.TemporaryDirectory(dir=home) as folder:
            costs.append(run(rows, Path(folder), options.steps, options.fit))
    if len(sizes) > 1:
        compare(sizes[-2:], *costs[-2:])
    if any(len(done) < len(options.steps) for done in costs):
        sys.exit("Some steps failed.")


if __name__ == "__main__":
    main()
