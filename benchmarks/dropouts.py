"""How well undetected values come back under each treatment, and the error of PPS with limits."""

import numpy as np
from benchmarks import datasets
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

import armillary as arm

BANDS = "UBVRIJK"


def treatments(values, limits):
    """Fit and impute arguments for each way of handling the flagged values."""
    return {
        "as limits": (values, {"limits": limits}),
        "as gaps": (np.where(limits, np.nan, values), {}),
        "as values": (values, {}),
    }


def report_bias(title, truth, values, limits, **arrays):
    hidden = limits != 0
    print(f"{title}: {hidden.mean():.0%} of values hidden. Mean (RMS) of imputed - true")
    for kind in (arm.SOM, arm.GTM, arm.PPS):
        cells, settings = [], {} if kind is arm.SOM else {"training": "em"}
        for name, (rows, extra) in treatments(values, limits).items():
            model = kind(n_nodes=1024, **settings).fit(rows, **arrays, **extra)
            misses = (model.impute(rows, **arrays, **extra) - truth)[hidden]
            cells.append(f"{name} {misses.mean():+.2f} ({np.sqrt(np.mean(misses**2)):.2f})")
        print(f"  {kind.__name__}: {', '.join(cells)}", flush=True)


def exact_log_p(mixture, row, limited):
    """log p(row | node) for each node of a PPS, when the row's one limit is a lower bound."""
    log_p = []
    for node, tangents in zip(mixture.nodes, mixture.tangents, strict=True):
        noise = np.diag(mixture.across * mixture.variance) + mixture.excess * tangents.T @ tangents
        seen, gap = noise[np.ix_(~limited, ~limited)], (row - node)[~limited]
        slope = np.linalg.solve(seen, noise[~limited][:, limited])[:, 0]
        spread = np.sqrt(noise[limited, limited] - slope @ noise[~limited][:, limited])
        beyond = norm.logsf(row[limited], node[limited] + slope @ gap, spread)
        log_p.append(multivariate_normal.logpdf(gap, cov=seen) + beyond.item())
    return np.array(log_p)


def report_approximation(n_features, n_rows=150):
    """With one limit in a row the exact likelihood has a closed form, by conditioning."""
    values, limits = datasets.with_limits(datasets.sheet(20_000, n_features).astype(float))
    model = arm.PPS(n_nodes=256, training="em", projection="mean").fit(values, limits=limits)
    chosen = np.flatnonzero(limits.sum(1) == 1)[:n_rows]
    placed = model.project(values[chosen], limits=limits[chosen])
    scaled = (values - model.scaling_.center) / model.scaling_.scale
    log_p = np.array(
        [exact_log_p(model.parameters_.mixture, scaled[n], limits[n] > 0) for n in chosen]
    )
    density = (
        logsumexp(log_p, 1) - np.log(256) - (limits[chosen] == 0) @ np.log(model.scaling_.scale)
    )
    places = softmax(log_p, axis=1) @ model.latent_
    places /= np.linalg.norm(places, axis=1, keepdims=True)
    steps = np.linalg.norm(places - placed.coordinates, axis=1) / model.geometry_.spacing[0]
    print(
        f"  {n_features} features: same node {np.mean(placed.node == log_p.argmax(1)):.0%}, "
        f"log-density off by {np.abs(placed.log_density - density).mean():.3f}, "
        f"place by {steps.mean():.3f} node spacings"
    )


def main():
    for n_axes in (2, 4):
        truth = datasets.sheet(30_000, n_axes=n_axes).astype(float)
        truth = (truth - truth.mean(0)) / truth.std(0)
        values, limits = datasets.with_limits(truth, 0.3)
        values[:, 7:], limits[:, 7:] = truth[:, 7:], 0
        title = f"{n_axes}-D sheet, top 30% of 7 columns of 21, in standard deviations"
        report_bias(title, truth, values, limits)

    sky = arm.simulate(rows=30_000).compute()
    mags, errors, truth = (
        np.column_stack([sky[f"{quantity}_{band}"] for band in BANDS]).astype(float)
        for quantity in ("mag", "magerr", "true_mag")
    )
    undetected = mags == 99
    values = np.where(undetected, errors, np.where(mags == -99, np.nan, mags))
    errors = np.where(undetected, np.nanmedian(errors[~undetected]), errors)
    report_bias(
        "Simulated survey, in magnitudes", truth, values, undetected.astype(np.int8), errors=errors
    )

    print("PPS at alpha = 0.5 against its exact likelihood, on rows with one limit")
    for n_features in (4, 7, 21):
        report_approximation(n_features)


if __name__ == "__main__":
    main()
