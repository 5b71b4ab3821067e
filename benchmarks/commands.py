"""Every command as a user types it, start-up included, on 1,000 rows and on 10M.

python -m benchmarks.commands [--catalogue SKY.zarr] [--rows 10000000] [COMMAND ...]

Models are fitted to the simulator's seven true magnitudes, with default settings.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import datasets

from armillary.commands.application import COMMANDS

ARMILLARY = [sys.executable, "-m", "armillary"]
SMALL_ROWS = 1_000
MAGNITUDES = "--features true_mag_*"
SDSS = "survey/sdss_dr14_star_galaxy_qso.csv"
SDSS_FEATURES = "--features", "colors(u, g, r, i, z)", "--features", "r"
MAPS = ("embedding", "som", "gtm", "pps")
FITS = (*MAPS, "pca", "ppca", "mppca", "isomap", "autoencoder", "hierarchy")
# The arguments of each command, in an order in which each finds its inputs.
LINES = {
    "simulate": "--rows {rows} -o sky.zarr",
    "info": "sky.zarr",
    "export": "sky.zarr --columns true_mag_* --columns class -o sky.parquet",
    "ingest": "sky.parquet -o table.zarr",
    **{f"fit {kind}": f"sky.zarr {MAGNITUDES} -o {kind}.zarr" for kind in FITS},
    "map": f"sky.zarr {MAGNITUDES} -o mapped.zarr",
    "project": "som.zarr sky.zarr -o placed.zarr",
    "cluster": "placed.zarr -o clusters.zarr",
    "markers": "clusters.zarr -o markers.csv",
    "proportions": "clusters.zarr --by class",
    "enrich": "clusters.zarr --reference class -o enriched.csv",
    "summarize": "placed.zarr --columns redshift -o nodes.csv",
    "compare": "placed.zarr placed.zarr --value redshift --min-rows 1 -o gold.zarr",
    "crosstab": "placed.zarr clusters.zarr -o crossed.csv",
    "outliers": "placed.zarr",
    "alike": "placed.zarr --row 0",
    "drift": "placed.zarr clusters.zarr",
    "diagnose": "placed.zarr -o judged.zarr",
    "classify": f"sky.zarr {MAGNITUDES} --label class -o labelled.zarr",
    "regress": f"sky.zarr {MAGNITUDES} --target redshift -o predicted.zarr",
    "series filter": "table.zarr --sheet sheet.csv --period 1:2 -o periodic.zarr",
    "series features": "table.zarr --sheet sheet.csv --components 2 -o shapes.zarr",
    "report": "placed.zarr --color class -o report.html",
    "explore": "placed.zarr --no-browser",
    "run": "recipe.toml",
    "demo": "--rows {rows} --no-browser",
}
FILES = {
    "sheet.csv": "sample,experiment,time\n"
    + "".join(f"true_mag_{band},bands,{time}\n" for time, band in enumerate("UBVRIJK")),
    "recipe.toml": 'steps.one = {command = "ingest", sources = "sky.parquet", output = "r.zarr"}',
}
# These only repeat others on 10M rows.
SMALL_ONLY = ("demo",)


def measure(command: list[str], folder: Path, patience: float) -> tuple[float, float, str]:
    """Wall and CPU seconds until it ends or serves a page, and its message if it failed."""
    start, said = time.perf_counter(), ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
        (timer := threading.Timer(patience, process.kill)).start()
        for line in process.stdout:
            said = said if said.startswith("error") else line
            if line.startswith("Exploring at"):
                process.kill()
        timer.cancel()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, has_failed = time.perf_counter() - start, status and "Exploring at" not in said
    fault = "stopped" if seconds >= patience else said.strip() if has_failed else ""
    return seconds, usage.ru_utime + usage.ru_stime, fault


def compare_help(folder: Path) -> None:
    commands = [*ARMILLARY, "--help"], [sys.executable, "-c", "import numpy"]
    ours, numpy = (min(measure(one, folder, 60)[0] for _ in range(7)) for one in commands)
    print(f"--help {ours:.3f} s, import numpy {numpy:.3f} s: {ours / numpy:.2f}×\n")


def compare_first_run(folder: Path) -> None:
    """The README's first command, with an empty cache of kernels and then with a full one."""
    line = ["map", str(datasets.public(SDSS)), *SDSS_FEATURES, "-o", "first.zarr", "--overwrite"]
    for model in "embedding", "som", "pps":
        command = ["env", f"NUMBA_CACHE_DIR={folder / model}", *ARMILLARY, *line, "--model", model]
        first, later = (measure(command, folder, 60)[0] for _ in range(2))
        print(f"{model}: first run {first:.1f} s, later {later:.1f} s: {first / later:.1f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="with those that make their inputs")
    parser.add_argument("--rows", type=int, default=10_000_000, help="0 for the small size alone")
    parser.add_argument("--catalogue", type=Path, help="a simulated store, for the large size")
    parser.add_argument("--patience", type=float, default=60, help="seconds for one command")
    parser.add_argument("--first-run", action="store_true", help="time only the compilation")
    given = parser.parse_args()
    if untimed := {step.command for step in COMMANDS} - LINES.keys():
        sys.exit(f"Add a line for {', '.join(untimed)}.")
    with tempfile.TemporaryDirectory() as root:
        if given.first_run:
            return compare_first_run(Path(root))
        folders = {rows: Path(root, str(rows)) for rows in (SMALL_ROWS, given.rows) if rows}
        for folder in folders.values():
            folder.mkdir()
            for name, text in FILES.items():
                (folder / name).write_text(text)
        if given.catalogue:
            (folders[given.rows] / "sky.zarr").symlink_to(given.catalogue.resolve())
        compare_help(Path(root))
        print(f"{'wall (CPU) s':16}" + "".join(f"{f'{rows:,} rows':>18}" for rows in folders))
        for name in given.commands or LINES:
            cells, faults = [], []
            for rows, folder in folders.items():
                is_given = name == "simulate" and given.catalogue
                if rows != SMALL_ROWS and (is_given or name in SMALL_ONLY):
                    continue
                line = shlex.split(f"{name} {LINES[name].format(rows=rows)}")
                wall, cpu, fault = measure([*ARMILLARY, *line], folder, given.patience)
                cells.append(f"{f'{wall:.2f} ({cpu:.2f})':>18}")
                faults.append(fault)
            print(f"{name:16}{''.join(cells)}", *filter(None, faults), flush=True)


if __name__ == "__main__":
    main()
