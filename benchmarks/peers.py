"""The other programs, each called through its own fit at the settings that suit it best."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp


def fastersom(rows, side, epochs=10, **options):
    from fastersom import SOM

    options = {"batch_size": 1024, "device": "cpu"} | options
    return SOM(side, side, n_epochs=epochs, random_state=0, **options).fit(rows)


def ugtm_start(rows, side=32, basis_side=8):
    from ugtm import ugtm_gtm

    return ugtm_gtm.initialize(rows, side, basis_side, 1.0)


def ugtm(rows, start, iterations):
    from ugtm import ugtm_gtm

    return ugtm_gtm.optimize(rows, start, 0.1, iterations, verbose=False)


def chemographykit(rows, iterations, device="cpu"):
    import torch
    from chemographykit.gtm import GTM

    shape = {"num_nodes": 1024, "num_basis_functions": 64, "basis_width": 1.0, "reg_coeff": 0.1}
    with contextlib.redirect_stderr(io.StringIO()):
        model = GTM(**shape, max_iter=iterations, tolerance=0, device=device)
        model.fit(torch.as_tensor(rows, dtype=torch.float64, device=device))


def log_likelihood(rows, nodes, variance):
    """The mean under round Gaussians, in plain float64: one judge for everyone's GTM."""
    exponents = -cdist(rows, nodes, "sqeuclidean") / (2 * variance)
    normaliser = np.log(len(nodes)) + rows.shape[1] / 2 * np.log(2 * np.pi * variance)
    return logsumexp(exponents, axis=1).mean() - normaliser


def som_errors(rows, nodes, columns):
    """Quantisation and topographic error, in plain float64: one judge for everyone's SOM."""
    distances = cdist(rows, nodes)
    first, second = (np.array(np.divmod(n, columns)) for n in distances.argpartition(1)[:, :2].T)
    return distances.min(1).mean(), (np.abs(first - second).max(0) > 1).mean()


def faiss_search(rows, nodes, threads):
    """With threads of its own, faiss is several times slower than with one, so it gets ours."""
    import faiss

    def search(part):
        faiss.omp_set_num_threads(1)
        return index.search(part, 1)[1][:, 0]

    index = faiss.IndexFlatL2(nodes.shape[1])
    index.add(nodes)
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(search, np.array_split(rows, threads))))


def gaussian_mixture(nodes, variance):
    """A GTM's density as scikit-learn holds it."""
    from sklearn.mixture import GaussianMixture

    mixture = GaussianMixture(len(nodes), covariance_type="spherical")
    mixture.means_, mixture.weights_ = nodes, np.full(len(nodes), 1 / len(nodes))
    mixture.covariances_ = np.full(len(nodes), variance)
    mixture.precisions_cholesky_ = mixture.covariances_**-0.5
    return mixture
