"""Hierarchies beside their own roots, on the held-out rows of the oil flow data."""

from benchmarks import datasets
from scipy.io import loadmat

import armillary as arm


def main():
    oil = loadmat(datasets.public("formats/matlab/oil_3Class.mat"))
    for kind in ("gtm", "pps", "ppca"):
        for depth in (1, 2, 3):
            model = arm.Hierarchy(kind=kind, depth=depth).fit(oil["DataTrn"])
            score = model.score(oil["DataTst"])
            print(
                f"{kind}, depth {depth}: {score:.2f} with {len(model.leaves_)} leaves", flush=True
            )


if __name__ == "__main__":
    main()
