"""Adapts a model's features to another table, which may have other names, codes and errors."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from armillary.errors import ArmillaryError, preview
from armillary.features.definition import Features, Source
from armillary.features.expression import Call, Column, Node, distinct, names_of, substitute
from armillary.features.extractor import ERRORS
from armillary.features.options import FeatureOptions, Names, Rules, listed, parse_rules
from armillary.features.resolve import (
    apply_rules,
    new_sources,
    quantity,
    recorded_options,
    require_numbers,
    rules_of,
)
from armillary.features.schema import Schema, fill, glob_matcher
from armillary.options.spelling import spell

# For each of a model's columns, what gives it in this table. None: the table lacks it.
Translation = Mapping[str, Node | None]

FIXED = ("features", "exclude", "transforms", "variable_genes", "weights")

log = logging.getLogger(__name__)


def translate(features: Features, schema: Schema, columns: Rules, absent: Names) -> Translation:
    """Parse rules such as `mag_g=G_AUTO`, `mag_*=MAG_*` and `flux_g=1000 * F_G`."""
    partners = (name for source in features.sources.values() for name in source.partners)
    known = dict.fromkeys([*features.sources, *partners]) if columns or absent else {}
    needed = {source.name for source in features.inputs}
    found: dict[str, Node | None] = {}
    rules = [
        *parse_rules("column", columns),
        *parse_rules("column", dict.fromkeys(listed(absent), "none")),
    ]
    for rule in rules:
        fits = glob_matcher(rule.pattern)
        matches = {name: match.groups() for name in known if (match := fits(name))}
        if not matches:
            raise ArmillaryError(
                f"The model has no column {rule.pattern}; it has {preview(known)}. In --column "
                "and --absent, the model's name comes first."
            )
        for name, wildcards in matches.items():
            text = fill(rule.value, wildcards)
            found[name] = None if rule.is_none else _tree(text, name in needed, schema)
    return found


def _tree(text: str, is_needed: bool, schema: Schema) -> Node:
    """Parse a rule's value. It may name a column that is not there, unless that `is_needed`."""
    if text in schema.addresses or (not is_needed and text.isidentifier()):
        return Column(text)
    return quantity(text, schema)


def as_values(features: Features) -> Features:
    """The same features, for a table that holds the values of their expressions."""
    items, sources = [], {}
    for item in features.items:
        own = features.sources[item.tree.name] if isinstance(item.tree, Column) else Source("")
        sources[item.name] = own._replace(name=item.name)
        items.append(item._replace(tree=Column(item.name), element=None))
    return Features(tuple(items), sources)


def adapt(
    features: Features,
    schema: Schema,
    translation: Translation,
    recorded: Mapping[str, Any] | None,
    overrides: FeatureOptions,
) -> Features:
    """The features for this table, whose record and `overrides` replace the model's rules."""

    def tree_of(column: Column) -> Node:
        return translation.get(column.name, column) or Column(f"{column.name} (absent)")

    def is_here(name: str) -> bool:
        return all(part in schema.addresses for part in names_of(tree_of(Column(name))))

    if fixed := [name for name in FIXED if getattr(overrides, name) is not None]:
        raise ArmillaryError(f"A projection cannot change {preview(fixed)}. Fit a new model.")
    used = [source.name for source in features.inputs if translation.get(source.name, True)]
    if lacking := [name for name in used if not is_here(name)]:
        schema.lacks(
            lacking,
            f" The model needs it: pass --column '{lacking[0]}=NAME', or --absent {lacking[0]!r} "
            "if it was not observed.",
        )
    if not used:
        raise ArmillaryError("--absent leaves none of the model's columns.")

    where, condition = (None, None) if overrides.where else (features.where, features.condition)
    selectors = names_of(condition)
    if not all(map(is_here, selectors)):
        log.warning(
            spell("%s lacks the columns of the model's --where, so all rows count."), schema.name
        )
        where, condition, selectors = None, None, []
    sources: dict[str, Source] = {}
    for name in (*(source.name for source in features.inputs), *selectors):
        sources |= _carried(features.sources[name], tree_of(Column(name)), translation, schema)
    for name, source in features.sources.items():  # partners keep their codes
        if source.missing and isinstance(here := translation.get(name, Column(name)), Column):
            sources.setdefault(here.name, Source(here.name, missing=source.missing))

    items = features.items
    if translation:
        items = features.substituted(tree_of)
        condition = condition and substitute(condition, tree_of)
    trees = distinct(item.tree for item in items)
    measured = {name for tree in trees for name in names_of(tree)} & schema.addresses.keys()
    require_numbers(sorted(measured), schema, "The model needs it")
    if overrides.where:
        where, condition = overrides.where, schema.condition(overrides.where)
        sources = new_sources(names_of(condition), schema) | sources
    elif where and condition:
        schema.check_types(condition, where)

    rules = rules_of(recorded_options(recorded, facts_only=True), overrides)
    described = apply_rules(sources, rules, schema, measured) if rules else sources
    for name, source in sources.items():
        if described[name].error != source.error:
            described[name] = described[name]._replace(typical_error=0.0)
    for source in features.inputs if translation else ():
        tree = translation.get(source.name)
        if isinstance(tree, Call) and source.error is not None:
            _warn_if_exact([described[name] for name in names_of(tree)], source.name)
    described |= _without_lacking_errors([described[name] for name in sorted(measured)], schema)
    return Features(items, described, where, condition)


def carried_sources(
    features: Features, translation: Translation, schema: Schema
) -> dict[str, Source]:
    """The model's codes and limits, for those of its columns that a table holds, by their names."""
    sources: dict[str, Source] = {}
    for name, source in features.sources.items():
        tree = translation.get(name, Column(name))
        if tree is not None and schema.addresses.keys() >= set(names_of(tree)):
            sources |= _carried(source._replace(error=None), tree, translation, schema)
    return sources


def _carried(
    source: Source, tree: Node, translation: Translation, schema: Schema
) -> dict[str, Source]:
    """The sources in this table that stand for one of the model's, with its codes and limits."""
    if not isinstance(tree, Column):
        codes = {"missing": source.missing, "undetected": source.undetected}
        fresh = new_sources(names_of(tree), schema)
        return {name: new._replace(**codes) for name, new in fresh.items()}  # type: ignore[arg-type]
    if tree.name not in schema.addresses:
        return {tree.name: Source(tree.name, absent=True)}
    if tree.name == source.name and not source.partners:
        return {tree.name: source}

    def renamed(partner: Any) -> Any:
        other = translation.get(partner, Column(partner)) if isinstance(partner, str) else partner
        if isinstance(partner, str) and not isinstance(other, Column | None):
            raise ArmillaryError(f"--column can rename {partner}, but not compute it.")
        return other.name if isinstance(other, Column) else other

    error, flag, limit = map(renamed, (source.error, source.flag, source.limit))
    lacks_limit = isinstance(source.limit, str) and limit not in schema.addresses
    flag = flag if flag in schema.addresses and not lacks_limit else None
    source = source._replace(name=tree.name, error=error, flag=flag, limit=limit)
    # Without a side, the reader stops at the first undetected value and asks for its limit.
    return {tree.name: source._replace(side="", limit=None) if lacks_limit else source}


def _warn_if_exact(sources: Sequence[Source], name: str) -> None:
    if all(source.error is None for source in sources):
        log.warning(
            spell(
                "The model's %s had errors, but its expression has none. Pass --errors '%s=COLUMN'."
            ),
            name,
            sources[0].name,
        )


def _without_lacking_errors(sources: Sequence[Source], schema: Schema) -> dict[str, Source]:
    lacking = [s for s in sources if isinstance(s.error, str) and s.error not in schema.addresses]
    named = [source for source in lacking if not str(source.error).startswith(ERRORS)]
    if named and not schema.is_positional:
        log.warning(
            spell(
                "%s lacks %s, so values are taken to have the median errors of the fit. "
                "To use its own, pass --errors."
            ),
            schema.name,
            preview((source.error for source in named), 4),
        )
    typical = {} if schema.is_positional else {s.name: s.typical_error or None for s in named}
    return {s.name: s._replace(error=typical.get(s.name), is_ivar=False) for s in lacking}
