"""From totals by pixel to colours."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled

LEVELS = 256
INK = 0.09  # the share of a picture that dots grow to fill
MAX_RADIUS = 3.0


def dot_radius(totals: NDArray[Any], scale: float = 1) -> float:
    """Large dots for few rows, single pixels for many. `scale` is pixels per point on screen."""
    occupied = np.count_nonzero(totals[..., 0]) / scale**0.5
    area = INK * totals.shape[0] * totals.shape[1] / max(occupied, 1)
    return float(min(np.sqrt(area / np.pi), MAX_RADIUS * scale))


def swell(totals: NDArray[Any], scale: float = 1) -> None:
    """Share out each pile of rows over a disc, in place, so that it shows its weight.

    A model sets rows of which it is sure right on their node: thousands may share one pixel.
    """
    _swell(totals, busiest(totals), MAX_RADIUS * scale)


@compiled
def _swell(totals: Any, top: float, most_radius: float) -> None:
    height, width, depth = totals.shape
    piles = [(y, x) for y in range(height) for x in range(width) if totals[y, x, 0] > 5 * top]
    amounts = [totals[y, x].astype(np.float64) for y, x in piles]
    for y, x in piles:
        totals[y, x] = 0
    for pile, (y, x) in enumerate(piles):
        square = min(amounts[pile][0] / top / np.pi, most_radius**2)
        reach = int(np.sqrt(square))
        rows = max(np.floor(amounts[pile][0] / (np.pi * square)), 1)
        for v in range(max(y - reach, 0), min(y + reach + 1, height)):
            for u in range(max(x - reach, 0), min(x + reach + 1, width)):
                if (v - y) ** 2 + (u - x) ** 2 <= square:
                    for channel in range(depth):
                        totals[v, u, channel] += int(
                            rows * amounts[pile][channel] / amounts[pile][0]
                        )


def spread(totals: NDArray[Any], radius: float) -> NDArray[Any]:
    """Add each pixel's totals to a smooth-edged disc around it."""
    if radius < 0.6:
        return totals
    offsets = np.arange(-int(radius + 0.5), int(radius + 0.5) + 1)
    disc = np.clip(radius + 0.5 - np.hypot(offsets, offsets[:, None]), 0, 1)
    return _spread(totals, disc.astype(np.float32))


@compiled
def _spread(totals: Any, disc: Any) -> Any:
    (height, width, depth), reach = totals.shape, len(disc) // 2
    spread = np.zeros(totals.shape, np.float32)
    for y in range(height):
        for x in range(width):
            if totals[y, x, 0]:
                for v in range(max(y - reach, 0), min(y + reach + 1, height)):
                    for u in range(max(x - reach, 0), min(x + reach + 1, width)):
                        share = disc[v - y + reach, u - x + reach]
                        for channel in range(depth):
                            spread[v, u, channel] += share * np.float32(totals[y, x, channel])
    return spread


def busiest(totals: NDArray[Any]) -> float:
    """The count that tops a scale. A few crowded pixels must not wash out the rest."""
    pixels = totals.reshape(-1, totals.shape[-1])
    counts = pixels[:: len(pixels) // 20_000 | 1, 0]
    counts = counts[counts > 0]
    rank = round(0.98 * (len(counts) - 1))
    return max(float(np.partition(counts, rank)[rank]) if len(counts) else 0, 2.0)


def by_count(
    totals: NDArray[Any], top: float, palette: NDArray[np.uint8], faintest: float = 1.0
) -> NDArray[np.uint8]:
    """(..., RGBA) by the logarithm of the count, from 1 to `top`."""
    flat = totals.reshape(-1, totals.shape[-1])
    return _by_count(flat, _ranks(top), top, palette, faintest).reshape(*totals.shape[:-1], 4)


def by_mean(
    totals: NDArray[Any], top: float, palette: NDArray[np.uint8] | None, faintest: float
) -> NDArray[np.uint8]:
    """(..., RGBA), more opaque where the count is higher.

    Without a `palette` the totals are (rows, red, green, blue). With one they are (rows, rows with
    a value, sum of levels, 0), and its last colour is for no value.
    """
    palette = np.empty((0, 3), np.uint8) if palette is None else palette
    rgba = _by_mean(totals.reshape(-1, 4), _ranks(top), top, palette, faintest)
    return rgba.reshape(totals.shape)


def _ranks(top: float) -> NDArray[np.float32]:
    """A table of log(count) / log(top), by the square root of count / top."""
    counts = np.linspace(0, 1, 4096) ** 2 * top
    return (np.log(np.maximum(counts, 1)) / np.log(top)).astype(np.float32)


@compiled
def _by_count(totals: Any, ranks: Any, top: float, palette: Any, faintest: float) -> Any:
    rgba = np.zeros((len(totals), 4), np.uint8)
    for i in range(len(totals)):
        count: Any = np.float32(totals[i, 0])
        if count > 0:
            rank = ranks[int(np.sqrt(min(count / top, 1)) * (len(ranks) - 1))]
            for channel in range(3):
                rgba[i, channel] = palette[int(rank * (LEVELS - 1)), channel]
            rgba[i, 3] = 255 * min(count, 1) * (faintest + (1 - faintest) * rank)
    return rgba


@compiled
def _by_mean(totals: Any, ranks: Any, top: float, palette: Any, faintest: float) -> Any:
    rgba = np.zeros((len(totals), 4), np.uint8)
    for i in range(len(totals)):
        count: Any = np.float32(totals[i, 0])
        if count > 0:
            if not len(palette):
                for channel in range(3):
                    rgba[i, channel] = min(totals[i, 1 + channel] / count + 0.5, 255)
            else:
                mean = min(totals[i, 2] / totals[i, 1] + 0.5, LEVELS - 1)
                level = int(mean) if totals[i, 1] else LEVELS
                for channel in range(3):
                    rgba[i, channel] = palette[level, channel]
            rank = ranks[int(np.sqrt(min(count / top, 1)) * (len(ranks) - 1))]
            rgba[i, 3] = 255 * min(count, 1) * (faintest + (1 - faintest) * rank)
    return rgba


def levels(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint16]:
    """Places in a palette, and one past its end for a missing value."""
    scaled = np.clip((values - low) * ((LEVELS - 1) / (high - low)), 0, LEVELS - 1) + 0.5
    return np.where(np.isnan(scaled), LEVELS, scaled).astype(np.uint16)


def over(top: NDArray[np.uint8], bottom: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """One RGBA image laid on another."""
    return _over(top.reshape(-1, 4), bottom.reshape(-1, 4)).reshape(top.shape)


@compiled
def _over(top: Any, bottom: Any) -> Any:
    rgba = bottom.copy()
    for i in range(len(top)):
        upper = np.float32(top[i, 3])
        if upper > 0:
            lower = bottom[i, 3] * (1 - upper / 255)
            for channel in range(3):
                mixed = top[i, channel] * upper + bottom[i, channel] * lower
                rgba[i, channel] = mixed / (upper + lower) + 0.5
            rgba[i, 3] = upper + lower + 0.5
    return rgba


def halved(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Half the width and height, which smooths edges."""
    quads = [image[y::2, x::2].astype(np.float32) for y in (0, 1) for x in (0, 1)]
    alpha = sum(quad[..., 3:] for quad in quads)
    colors = sum(quad[..., :3] * quad[..., 3:] for quad in quads) / np.maximum(alpha, 1)
    return np.concatenate([colors, alpha / 4], axis=-1).round().astype(np.uint8)
