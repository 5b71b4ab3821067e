"""Python values from the text of those options that are more than a word or a number.

Each raises a ValueError with the rest of a sentence that starts with the option's name.
"""

import re

COUNT = r"\d{1,9}"


def shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(rf"\s*({COUNT})\s*[xX×,]\s*({COUNT})\s*", text)):
        raise ValueError(f"is {text!r}. Give rows by columns, as in 32x32.")
    return int(match[1]), int(match[2])


def count_or_shape(text: str) -> int | tuple[int, int]:
    return int(text) if re.fullmatch(COUNT, text) else shape(text)


def counts(text: str) -> list[int]:
    if not re.fullmatch(rf"{COUNT}(\s*,\s*{COUNT})*", text):
        raise ValueError(f"is {text!r}. Give whole numbers and commas, as in 256,1024,4096.")
    return list(map(int, text.split(",")))


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise ValueError(f"is {text!r}. Give numbers and commas, as in 0.1,0.5.") from None


def wavelengths(texts: list[str]) -> dict[str, tuple[float, ...]] | None:
    pairs = (text.rpartition("=") for text in texts)
    return {columns.strip() or "*": numbers(values) for columns, _, values in pairs} or None


def centres(texts: list[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    by_map = {name.strip(): places for name, _, places in pairs}
    if len(by_map) < len(pairs):
        raise ValueError("names a map twice. Join its places with ';'.")
    return by_map


def names(texts: list[str]) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise ValueError(f"is {wrong[0]!r}. Give CLUSTER=NAME, as in '3=B cells'.")
    pairs = (text.split("=", 1) for text in texts)
    return {cluster.strip(): name.strip() for cluster, name in pairs}


def priors(texts: list[str]) -> str | dict[str, float]:
    if texts == ["equal"]:
        return "equal"
    try:
        pairs = (text.rsplit("=", 1) for text in texts)
        return {name.strip(): float(share) for name, share in pairs}
    except ValueError:
        raise ValueError("takes CLASS=SHARE, as in 'QSO=0.01', or equal.") from None
