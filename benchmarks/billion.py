"""Fit, project and draw a billion simulated rows of seven fluxes, on two workers of 2 GB."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.pipeline import CLUSTER, measure, show

MODELS = {"embedding": "NeighborEmbedding", "som": "SOM", "gtm": "GTM", "pps": "PPS"}
CATALOGUE_BYTES, PROJECTION_BYTES, SPARE_BYTES = 26.5, 21, 1e9  # for each row; and in all
START = 'import armillary as arm\nwith arm.connect("workers.toml"):\n    '
STORED = {"sky": 'arm.open("sky.zarr")', "kept": "placed"}
# A catalogue that is not stored cannot be linked, so its columns would be copied.
LAZY = {
    "sky": 'arm.simulate(rows={rows}, columns="flux_*")',
    "kept": 'placed[placed.attrs["results"]]',
}
STEPS = {
    "simulate": 'arm.simulate("sky.zarr", rows={rows}, columns="flux_*")',
    "fit": 'arm.{model}(features="flux_*", errors="none", transforms="asinh")'
    '.fit({sky}).save("model.zarr")',
    "project": 'placed = arm.load("model.zarr").project({sky}); '
    'arm.write_projection({kept}, "placed.zarr")',
    "draw": 'arm.views.save(arm.views.map("placed.zarr"), "map.png")',
}


def run(steps, folder, rows, model, source):
    """Each step is a Python process of its own, with its own workers."""
    (folder / "workers.toml").write_text(CLUSTER)
    parts = {name: text.format(rows=rows) for name, text in source.items()}
    for name in steps:
        code = START + STEPS[name].format(rows=rows, model=model, **parts)
        if not (cost := measure([sys.executable, "-c", code], folder)):
            sys.exit(f"The step {name} failed. The earlier outputs are kept in {folder}.")
        yield name, cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e7, help="1e9 for the full run.")
    parser.add_argument("--model", choices=MODELS, default="embedding")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="For the stores.")
    parser.add_argument("--image", default="billion.png")
    parser.add_argument("--lazy", action="store_true", help="Never store the catalogue.")
    options = parser.parse_args()
    rows, model, free = (
        int(options.rows),
        MODELS[options.model],
        shutil.disk_usage(options.folder).free,
    )
    needed = rows * PROJECTION_BYTES * (1.5 if options.model in ("gtm", "pps") else 1) + SPARE_BYTES
    if needed > free:
        sys.exit(f"{free / 1e9:.0f} GB are free, and the projection takes {needed / 1e9:.0f}.")
    is_lazy = options.lazy or needed + rows * CATALOGUE_BYTES > free
    steps, source = (list(STEPS)[1:], LAZY) if is_lazy else (list(STEPS), STORED)
    print(f"{free / 1e9:.0f} GB are free.", end=" ")
    print("The simulator stands in for a stored catalogue." if is_lazy else "The rows are stored.")

    folder = Path(tempfile.mkdtemp(dir=options.folder))
    (folder / "small").mkdir()
    list(run(steps, folder / "small", 20_000, model, source))  # compiles the kernels
    costs = show(rows, run(steps, folder, rows, model, source), folder)
    mapping = sum(cost.seconds for name, cost in costs.items() if name != "simulate")
    shutil.copy(folder / "map.png", options.image)
    print(f"Fitting, projecting and drawing took {mapping:.0f} s. The map is in {options.image}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
