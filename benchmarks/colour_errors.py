"""What it costs to treat the errors of colours that share a band as independent.

A GTM is fitted to six adjacent colours of the simulated survey. Held-out rows are then denoised
twice under that model, in plain float64: with independent errors, and with their true covariance.
"""

from itertools import pairwise

import numpy as np
from scipy.special import softmax

import armillary as arm

BANDS = "UBVRIJK"
COLOURS = [f"mag_{blue} - mag_{red}" for blue, red in pairwise(BANDS)]
DIFFERENCES = -np.diff(np.eye(len(BANDS)), axis=0)  # (colour, band)


def per_band(sky, quantity):
    return np.column_stack([sky[f"{quantity}_{band}"] for band in BANDS]).astype(float)


def denoise(model, colours, covariances):
    """Each row's posterior mean place and colours, given the (row, colour, colour) errors."""
    scatter = np.diag(model.variance_ * model.scaling_.scale**2)
    precisions = np.linalg.inv(covariances + scatter)
    gaps = colours[:, None] - model.nodes_
    shares = softmax(-0.5 * np.einsum("nkd,nkd->nk", gaps @ precisions, gaps), axis=1)
    gap = np.einsum("nk,nkd->nd", shares, gaps)
    return shares @ model.latent_, colours - (covariances @ precisions @ gap[..., None])[..., 0]


def main(rows=100_000, held_out=4000):
    sky = arm.simulate(rows=rows).compute()
    detected = np.random.default_rng(0).permutation(
        np.flatnonzero((per_band(sky, "mag") < 90).all(1))
    )
    test, train = sky.isel(row=detected[:held_out]), sky.isel(row=detected[held_out:])
    model = arm.GTM(grid=(32, 32), training="em", features=COLOURS, errors="mag_*=magerr_*").fit(
        train
    )

    colours, truth = (per_band(test, name) @ DIFFERENCES.T for name in ("mag", "true_mag"))
    errors = per_band(test, "magerr")
    correlated = (DIFFERENCES * errors[:, None] ** 2) @ DIFFERENCES.T
    places, independent = denoise(model, colours, correlated * np.eye(len(COLOURS)))
    exact_places, exact = denoise(model, colours, correlated)
    gap = np.abs(places - model.transform(test)).max()
    print(f"The independent places are within {gap:.1e} of the model's own.")

    moved = np.linalg.norm(places - exact_places, axis=1) / np.ptp(model.latent_)
    noisiest = errors.mean(1) > np.quantile(errors.mean(1), 0.75)
    print("rows              RMS error (mag): observed, independent, exact   moved: median, 90%")
    for name, chosen in ("all", slice(None)), ("noisiest quarter", noisiest):
        rms = [
            np.sqrt(np.mean((guess - truth)[chosen] ** 2))
            for guess in (colours, independent, exact)
        ]
        median, most = np.quantile(moved[chosen], [0.5, 0.9])
        print(f"{name:<17} {rms[0]:25.3f} {rms[1]:12.3f} {rms[2]:7.3f} {median:15.1%} {most:6.1%}")


if __name__ == "__main__":
    main()
