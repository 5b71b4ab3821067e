"""Drafts of a SOM, which do the early steps of its schedule on fewer nodes or fewer features.

A map is smooth while its radius is wide, so a map of half the side can stand in for it. And the
rows of a wide table find their places by their leading principal components.
"""

import math
from dataclasses import replace
from operator import call

import numpy as np

from armillary.kernels.mixture import Sums
from armillary.models.geometry import Geometry
from armillary.models.kohonen import Codebook, KohonenRule, smooth
from armillary.models.principal import Principal
from armillary.parallel.block import Block
from armillary.parallel.blocks import MemoryBlocks

MIN_HALVED_SIDE, ROWS_PER_DRAFT_NODE = 8, 40
# These radii are multiples of the last: the narrowest that is worth halving a map for, that at
# which the draft is enlarged, and that from which the schedule goes on.
MIN_HALVED_RADIUS, ENLARGING_RADIUS, RESUMING_RADIUS = 2.5, 1.35, 1.15
N_COMPONENTS, MIN_WIDE_FEATURES = 48, 150
MIN_SPREAD = 1e-5  # as a share of the first; rounding decides the direction of a shorter axis


def can_halve(rule: KohonenRule) -> bool:
    is_smooth = rule.sigma_start > MIN_HALVED_RADIUS * rule.sigma_end
    return is_smooth and min(rule.geometry.shape or [0]) >= MIN_HALVED_SIDE


def is_wide(rows: Block) -> bool:
    """Whether the rows have many features, and all their values are measured equally well."""
    is_plain = rows.errors is None and rows.limits is None
    return (
        is_plain and rows.values.shape[1] >= MIN_WIDE_FEATURES and not np.isnan(rows.values).any()
    )


def after_half_map(rule: KohonenRule, rows: Block, axes: Principal, n_steps: int) -> KohonenRule:
    """Fit a map of half the side, and return the rule that goes on from it at full size."""
    shape = np.array(rule.geometry.shape)
    halves = (shape + 1) // 2
    half = replace(rule, geometry=Geometry.grid(halves), sigma_start=rule.sigma_start / 2)
    rows = rows[: ROWS_PER_DRAFT_NODE * half.geometry.n_nodes]
    sums = _sums(half, _fit(half, rows, axes, n_steps), rows)
    row, column = (np.arange(n) * m // n for n, m in zip(shape, halves, strict=True))
    parents = (row[:, None] * halves[1] + column).ravel()
    radius = ENLARGING_RADIUS * rule.sigma_end
    total, weight = smooth(rule.geometry, radius, sums.total[parents], sums.weight[parents])
    nodes = total / np.where(weight > 0, weight, 1)  # a value that no row informs is the centre
    return replace(rule, first_nodes=nodes, sigma_start=RESUMING_RADIUS * rule.sigma_end)


def after_components(rule: KohonenRule, rows: Block, axes: Principal, n_steps: int) -> KohonenRule:
    """Fit a map to the rows' principal components, and return the rule that goes on from it."""
    spreads = np.sqrt(axes.variances)
    directions = axes.axes / np.where(spreads > MIN_SPREAD * spreads[0], spreads, np.inf)[:, None]
    components = replace(rows, values=rows.values @ directions.T.astype(rows.values.dtype))
    centre = directions @ axes.mean
    draft = _fit(rule, components, Principal(centre, np.diag(spreads)), n_steps)
    nodes = (draft.nodes - centre) @ directions
    nodes += axes.mean
    return replace(rule, first_nodes=nodes, sigma_start=rule.sigma_end)


def _fit(rule: KohonenRule, rows: Block, axes: Principal, n_steps: int) -> Codebook:
    if can_halve(rule):
        rule = after_half_map(rule, rows, axes, n_steps)
    else:
        rule = replace(rule, first_nodes=axes.spanned(rule.geometry.points))
        # A narrow map cannot be halved, so its radius may still have far to shrink.
        n_steps = round(n_steps * max(math.log2(rule.sigma_start / rule.sigma_end), 1))
    codebook = rule.start(rows, np.random.default_rng(0))
    for step in range(n_steps):
        codebook = rule.update(codebook, _sums(rule, codebook, rows), step / (n_steps - 1))
    return codebook


def _sums(rule: KohonenRule, codebook: Codebook, rows: Block) -> Sums:
    return MemoryBlocks.split(rows).reduce(call, rule.statistics(codebook))
