"""From options and a table's column names to the definition of its features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from armillary.catalogue.features.definition import Feature, Features, Source
from armillary.catalogue.features.expression import Column, Node, is_condition, names_of
from armillary.catalogue.features.options import EVERY, FeatureOptions, Rule, listed
from armillary.catalogue.features.rules import (
    apply_rules,
    partners_of,
    require_numbers,
    rules_of,
)
from armillary.catalogue.features.schema import Schema, glob_matcher, is_glob
from armillary.errors import ArmillaryError, preview

# What a catalogue records of these is a fact about its columns, whichever features are chosen.
FACTS = ("missing", "undetected", "limit_flags", "limit")


def recorded_options(recorded: Mapping[str, Any] | None, *, facts_only: bool) -> FeatureOptions:
    names = FACTS if facts_only else [field.name for field in fields(FeatureOptions)]
    return FeatureOptions(**{k: v for k, v in (recorded or {}).items() if k in names})


def resolve(
    options: FeatureOptions,
    schema: Schema,
    recorded: Mapping[str, Any] | None = None,
    default: Sequence[str] = (),
) -> Features:
    """Without `options.features`, use those `recorded` by the catalogue, or else `default`."""
    wanted = listed(options.features)
    base = recorded_options(recorded, facts_only=bool(wanted))
    rules = rules_of(base, options)
    where, weighted_by = options.where or base.where, options.weights or base.weights
    condition = schema.condition(where) if where else None
    weights = quantity(weighted_by, schema) if weighted_by else None

    skipped = partners_of(rules, schema) | (
        {weights.name} if isinstance(weights, Column) else set()
    )
    remaining = [t for t in listed(base.features) if schema.matches(t) or _is_expression(t, schema)]
    if wanted := wanted or remaining:
        trees = {k: tree for text in wanted for k, tree in _select(str(text), schema, skipped)}
    else:
        trees = {name: Column(name) for name in default if name not in skipped}
    unwanted = [t for t in listed(base.exclude) if _named(t, trees, schema)]
    trees = _exclude(trees, [*unwanted, *listed(options.exclude)], schema)
    if not trees:
        numeric = [
            k for k, columns in schema.members.items() if any(map(schema.is_numeric, columns))
        ]
        raise ArmillaryError(
            f"Choose the features of {schema.name} with --features, which takes names, globs and "
            f"expressions. Its numeric columns: {preview(numeric, 60)}."
        )

    measured = dict.fromkeys(name for tree in trees.values() for name in names_of(tree))
    require_numbers(measured, schema, "Leave it out with --exclude")
    others = [name for tree in (condition, weights) if tree for name in names_of(tree)]
    sources = apply_rules(new_sources([*measured, *others], schema), rules, schema, set(measured))
    items = _transformed(trees, base.rules("transforms"), options.rules("transforms"), schema)
    return Features(items, sources, where, condition, weights)


def new_sources(names: Sequence[str], schema: Schema) -> dict[str, Source]:
    return {name: Source(name, schema.variable(name).unit) for name in names}


def quantity(text: str, schema: Schema) -> Node:
    tree = schema.tree(text)
    if is_condition(tree) or not names_of(tree):
        raise ArmillaryError(
            f"{text!r} is not a quantity made from columns. A condition belongs in --where."
        )
    require_numbers(names_of(tree), schema, "Choose another column")
    return tree


def columns_named(text: str, schema: Schema) -> list[str]:
    """The columns that a name or a glob stands for; none if it is an expression."""
    names = [match.column for match in schema.matches(text)]
    if names and _is_pattern(text, schema) and _is_expression(text, schema):
        raise ArmillaryError(
            f"{text!r} is both a glob, for {preview(names, 3)}, and a product. "
            "Put spaces around * to multiply, or name the columns."
        )
    looks_like_glob = text.startswith("*") or text.endswith("*") or "?" in text or "_*" in text
    if not names and looks_like_glob and not _is_expression(text, schema):
        schema.lacks([text])
    return names


def _is_pattern(text: str, schema: Schema) -> bool:
    return is_glob(text) and not schema.exact(text.strip("`"))


def _select(text: str, schema: Schema, skipped: set[str]) -> list[tuple[str, Node]]:
    """The features that one name, glob or expression stands for."""
    text = text if text in schema.addresses else text.strip()
    names = columns_named(text, schema)
    if names and _is_pattern(text, schema):
        names = [name for name in names if name not in skipped]
        if not names:
            raise ArmillaryError(f"--features {text!r} matches only errors, flags or weights.")
    if names:
        return [(name, Column(name)) for name in names]
    if len(parts := re.split(r"[,\s]+", text)) > 1 and all(map(schema.exact, parts)):
        raise ArmillaryError(
            f"--features {text!r} names several columns. Repeat the option for each."
        )
    if text.isdigit() and schema.is_positional:
        raise ArmillaryError(f"The columns of an array are named by position: write 'x{text}'.")
    tree = quantity(text, schema)
    return [(tree.name if isinstance(tree, Column) else text, tree)]


def _is_expression(text: str, schema: Schema) -> bool:
    try:
        schema.tree(text)
    except ArmillaryError:
        return False
    return True


def _named(pattern: str, trees: Mapping[str, Node], schema: Schema) -> set[str]:
    """The features that a pattern names: as columns, or by the text of their expressions."""
    if pattern == EVERY or pattern in trees:
        return set(trees) if pattern == EVERY else {pattern}
    fits = glob_matcher(pattern)
    expressions = {name for name in trees if name not in schema.addresses and fits(name)}
    return expressions | ({match.column for match in schema.matches(pattern)} & trees.keys())


def _exclude(trees: dict[str, Node], patterns: list[str], schema: Schema) -> dict[str, Node]:
    dropped: set[str] = set()
    for pattern in patterns:
        named = _named(pattern, trees, schema)
        if not named and not schema.matches(pattern):
            schema.lacks([pattern], " Check --exclude.")
        dropped |= named
    if trees and dropped == trees.keys():
        raise ArmillaryError(f"--exclude leaves none of the features {preview(trees)}.")
    return {name: tree for name, tree in trees.items() if name not in dropped}


def _transformed(
    trees: dict[str, Node], recorded: list[Rule], given: list[Rule], schema: Schema
) -> tuple[Feature, ...]:
    transforms: dict[str, str] = {}
    for rule in (*recorded, *given):
        named = _named(rule.pattern, trees, schema)
        if not named and rule in given:
            raise ArmillaryError(f"{rule} matches none of the features: {preview(trees)}.")
        transforms |= dict.fromkeys(named, rule.value.lower())
    return tuple(Feature(name, tree, transforms.get(name, "")) for name, tree in trees.items())


def check_used(options: FeatureOptions, features: Features) -> None:
    """An option that would change nothing is a mistake that should not pass in silence."""
    sources = features.sources.values()
    if listed(options.limit) and not any(s.undetected or s.flag for s in sources):
        raise ArmillaryError(
            "--limit gives the side of limits, but no value is marked as one. "
            "Add --undetected 'mag_*=99' or --limit-flags 'mag_*=l_mag_*'."
        )
    if listed(options.error_floor) and not features.has_errors:
        raise ArmillaryError("--error-floor needs errors to add to. Give --errors or --ivar.")
