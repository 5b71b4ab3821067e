"""Each row's χ² and pulls in its likeliest subspace, as one compiled loop.

With the precisions p = 1 / (v + s²), which are 0 at gaps and limits, a row's place z in a subspace
solves (I + Wᵀ p W) z = Wᵀ p (t − μ). L is the Cholesky factor of that matrix, packed by lines.
"""

from typing import Any

import numpy as np

from armillary.analysis.answers.placed import Floats
from armillary.catalogue.block import Block
from armillary.kernels.compiling import compiled
from armillary.models.linear.subspaces import Subspaces

TILE_VALUES, FEWEST_TILE_ROWS, MOST_TILE_ROWS = 2**13, 32, 128
FACTORS_PER_LOG = 8  # so many variances multiply without overflow


def residuals(block: Block, subspaces: Subspaces) -> tuple[Floats, Floats]:
    """χ², and the (row, feature) pulls. A limit adds to them only if it is broken."""
    shape, loadings = block.values.shape, np.ascontiguousarray(subspaces.loadings.mT)
    down, across = np.tril_indices(loadings.shape[1])
    products = np.ascontiguousarray(loadings[:, down] * loadings[:, across])
    means, variances = np.array(subspaces.means, order="C"), np.array(subspaces.variances)
    noise = np.zeros(shape) if block.errors is None else np.square(block.errors, dtype=np.float64)
    sides = np.zeros(shape, np.int8) if block.limits is None else block.limits
    rows = np.array(block.values, np.float64), noise, sides
    squares, pulls = np.empty(len(block)), np.empty(shape)
    step = int(np.clip(TILE_VALUES // shape[1], FEWEST_TILE_ROWS, MOST_TILE_ROWS))
    model = np.log(subspaces.shares), means, loadings, products, variances
    _fit(*map(np.ascontiguousarray, rows), *model, step, squares, pulls)
    return squares, pulls


@compiled
def _fit(
    values: Any, noise: Any, sides: Any, log_shares: Any, means: Any, loadings: Any,
    products: Any, variances: Any, step: int, squares: Any, pulls: Any,
) -> None:  # fmt: skip
    """Within a tile, rows lie along the last axis, so that each step is one vector operation."""
    (count, size, width), n_rows = loadings.shape, len(values)
    tile = np.zeros((3, width, step))  # values, squared errors, and 1 if measured
    weighted = np.empty((2, width, step))
    factors, solved = np.empty((count, products.shape[1], step)), np.empty((count, size, step))
    costs, inverse, work = np.empty((count, step)), np.empty((size, size)), np.empty((3, width))
    for start in range(0, n_rows, step):
        rows = range(start, min(start + step, n_rows))
        for row in rows:
            for feature in range(width):
                value = values[row, feature]
                measured = value == value and sides[row, feature] == 0
                tile[0, feature, row - start] = value if measured else 0.0
                tile[1, feature, row - start] = noise[row, feature] if measured else 0.0
                tile[2, feature, row - start] = measured
        for one in range(count):
            _weigh(tile, means[one], variances[one], weighted, costs[one])
            np.dot(products[one], weighted[0], factors[one])
            np.dot(loadings[one], weighted[1], solved[one])
            _factorize(factors[one], solved[one], costs[one])
        for row in rows:
            at, best = row - start, 0
            for one in range(1, count):
                if costs[one, at] - costs[best, at] < 2 * (log_shares[one] - log_shares[best]):
                    best = one
            total = _fitted(factors[best], solved[best], at, loadings[best], inverse, work)
            for feature in range(width):
                gap = values[row, feature] - means[best, feature] - work[0, feature]
                spread, side = variances[best] + noise[row, feature], sides[row, feature]
                # A measured value draws the fit towards itself, and a limit does not.
                doubt = work[1, feature] if side else -min(work[1, feature], spread * (1 - 1e-9))
                pull = gap / np.sqrt(spread + doubt)
                if gap != gap or side * gap < 0:
                    pull = 0.0
                else:
                    total += pull * pull if side else gap * gap / spread
                pulls[row, feature] = pull
            squares[row] = total


@compiled
def _weigh(tile: Any, mean: Any, variance: float, weighted: Any, costs: Any) -> None:
    """Set p and p (t − μ), and the cost Σ p (t − μ)² − Σ log p."""
    costs[:], product = 0, np.ones(len(costs))
    for feature in range(len(mean)):
        values, noise, measured = tile[0, feature], tile[1, feature], tile[2, feature]
        precisions, gaps, centre = weighted[0, feature], weighted[1, feature], mean[feature]
        for row in range(len(costs)):
            precisions[row] = measured[row] / (variance + noise[row])
            product[row] *= precisions[row] + (1 - measured[row])
        for row in range(len(costs)):
            gaps[row] = precisions[row] * (values[row] - centre)
            costs[row] += gaps[row] * (values[row] - centre)
        if (len(mean) - 1 - feature) % FACTORS_PER_LOG == 0:
            for row in range(len(costs)):
                costs[row] -= np.log(product[row])
                product[row] = 1


@compiled
def _factorize(factor: Any, solved: Any, costs: Any) -> None:
    """Turn Wᵀ p W into L, with its diagonal inverted; b into L⁻¹b; and the cost into −2 log p."""
    product = np.ones(len(costs))
    for i in range(len(solved)):
        line, own = i * (i + 1) // 2, solved[i]
        for j in range(i + 1):
            above, entry = j * (j + 1) // 2, factor[line + j]
            for k in range(j):
                left, right = factor[line + k], factor[above + k]
                for row in range(len(costs)):
                    entry[row] -= left[row] * right[row]
            pivot, earlier = factor[above + j], solved[j]
            if j < i:
                for row in range(len(costs)):
                    entry[row] *= pivot[row]
                    own[row] -= entry[row] * earlier[row]
            else:
                for row in range(len(costs)):
                    entry[row] = 1 / np.sqrt(1 + max(entry[row], 0.0))
                for row in range(len(costs)):
                    own[row] *= entry[row]
                    product[row] *= entry[row]
                    costs[row] -= own[row] * own[row]
    for row in range(len(costs)):
        costs[row] -= 2 * np.log(product[row])


@compiled
def _fitted(factor: Any, solved: Any, row: int, loadings: Any, inverse: Any, work: Any) -> float:
    """Give |z|², and put W z and its variance into the first two lines of `work`."""
    size, width = loadings.shape
    for feature in range(width):
        work[0, feature] = work[1, feature] = 0
    for i in range(size):
        line = i * (i + 1) // 2
        for feature in range(width):
            work[2, feature] = 0
        for j in range(i + 1):
            entry = 1.0 * (i == j)
            for k in range(j, i):
                entry -= factor[line + k, row] * inverse[k, j]
            inverse[i, j] = entry = entry * factor[line + i, row]
            for feature in range(width):
                work[2, feature] += entry * loadings[j, feature]
        along = solved[i, row]
        for feature in range(width):
            work[0, feature] += along * work[2, feature]
            work[1, feature] += work[2, feature] ** 2
    total = 0.0
    for j in range(size):
        place = 0.0
        for i in range(j, size):
            place += inverse[i, j] * solved[i, row]
        total += place * place
    return total
