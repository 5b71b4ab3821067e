"""Resolves the feature options against a table's columns, giving `Features`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import chain, pairwise
from typing import Any

from armillary.errors import ArmillaryError, preview
from armillary.features.definition import Feature, Features, Source
from armillary.features.expression import (
    Call,
    Column,
    Node,
    Vector,
    distinct,
    element_texts,
    is_condition,
    names_of,
)
from armillary.features.options import EVERY, FeatureOptions, Rule, listed, number_in
from armillary.features.schema import Match, Schema, fill, glob_matcher, is_glob, kind_of
from armillary.store.columns import FILE

PAIRING = ("errors", "ivar", "limit_flags", "limit")
COLORS = re.compile(r"colou?rs\s*\((.*)\)", re.DOTALL)
BAND = re.compile(r"(?:`[^`]*`|[^,])+")  # a comma in backticks belongs to the name


def rules_of(recorded: FeatureOptions, given: FeatureOptions) -> list[Rule]:
    """A catalogue's recorded rules and then the user's, so that the user's take precedence."""
    options = ("missing", "undetected", *PAIRING, "error_floor")
    own = [rule._replace(recorded=True) for option in options for rule in recorded.rules(option)]
    return own + [rule for option in options for rule in given.rules(option)]


def matches_of(rule: Rule, schema: Schema) -> list[Match]:
    matches = schema.matches(rule.pattern)
    if not (matches or rule.recorded):
        schema.lacks([rule.pattern], f" Check {rule}.")
    return matches


def partners_of(rules: Iterable[Rule], schema: Schema) -> set[str]:
    """The columns that hold another column's errors, limit flags or limits."""
    return {
        partner
        for rule in rules
        if rule.option in PAIRING
        for match in matches_of(rule, schema)
        if (partner := schema.partner(match, rule.value)) not in (None, match.column)
        and partner is not None
    }


def apply_rules(
    sources: Mapping[str, Source], rules: list[Rule], schema: Schema, measured: set[str]
) -> dict[str, Source]:
    """Apply the rules to the sources. Only the sources in `measured` get errors."""
    described = dict(sources)
    unpaired: dict[tuple[str, bool], tuple[Rule, Match]] = {}
    paired = set()
    for rule in rules:
        is_error = rule.option in ("errors", "ivar")
        matches = matches_of(rule, schema)
        if rule.option == "limit_flags" and not (rule.is_none or rule.recorded):
            _require_some_partner(rule, matches, schema)
        for match in matches:
            source = described.get(match.column)
            if source is None or (is_error and source.name not in measured):
                continue
            changes = _changes(rule, match, source, schema)
            if changes is not None:
                described[source.name] = source._replace(**changes)
                if is_error or rule.option == "limit":
                    paired.add((source.name, is_error))
            elif not (rule.recorded or rule.option == "limit_flags"):  # some bands have no flags
                unpaired[source.name, is_error] = rule, match

    for (name, is_error), (rule, match) in unpaired.items():
        source = described[name]
        if (name, is_error) not in paired and (is_error or source.undetected or source.flag):
            other = rule._replace(pattern=name, value="COLUMN")
            without = f", or --errors '{name}=none' if it has none" * is_error
            schema.lacks(
                [fill(rule.value, match.wildcards)],
                f" {rule} pairs it with {name}. Add {other}{without}.",
            )
    for source in described.values():
        _check(source, schema)
    return _with_partners_codes(described, rules, schema)


def _changes(rule: Rule, match: Match, source: Source, schema: Schema) -> dict[str, Any] | None:
    """The fields that a rule sets, or None if the partner that it names is not there."""
    if rule.option in ("missing", "undetected"):
        if rule.is_none:
            return {rule.option: ()} | ({"trusted": True} if rule.option == "missing" else {})
        # A code has one meaning, which is the last that it was given.
        other = "undetected" if rule.option == "missing" else "missing"
        codes = (*getattr(source, rule.option), *_codes(rule))
        numbers = set(map(float, codes))
        return {
            rule.option: tuple(dict.fromkeys(codes)),
            other: tuple(code for code in getattr(source, other) if float(code) not in numbers),
        }
    if rule.option == "error_floor":
        share = rule.value.endswith("%")
        floor = _size(rule, rule.value.removesuffix("%"))
        return {"relative_floor": floor / 100} if share else {"floor": floor}

    partner: str | float | None = schema.partner(match, rule.value)
    if rule.option == "limit":
        partner = number_in(rule.value) if partner is None else partner
        if partner is None and rule.value:
            return None
        return {"side": rule.side, "limit": None if partner == source.name else partner}
    if partner is None and not rule.is_none:
        if rule.option == "limit_flags" or number_in(rule.value) is None:
            return None
        partner = _size(rule, rule.value)
    if rule.option == "limit_flags":
        return {"flag": partner, "ignores_flag": rule.is_none}
    return {"error": partner, "is_ivar": rule.option == "ivar"}


def _codes(rule: Rule) -> list[str]:
    codes = [code.strip() for code in rule.value.split(",")]
    if any(number_in(code) is None for code in codes):
        raise ArmillaryError(f"{rule} needs a number, as in --{rule.option} 'mag_*=-99'.")
    return codes


def _size(rule: Rule, text: str) -> float:
    number = number_in(text)
    if number is None or not 0 <= number < float("inf"):
        raise ArmillaryError(f"{rule} needs a number that is not negative.")
    return number


def _require_some_partner(rule: Rule, matches: list[Match], schema: Schema) -> None:
    if not any(schema.partner(match, rule.value) for match in matches):
        schema.lacks([fill(rule.value, matches[0].wildcards)], f" Check {rule}.")


def _check(source: Source, schema: Schema) -> None:
    name = source.name
    if source.flag and not source.side:
        raise ArmillaryError(
            f"{source.flag} flags limits in {name}, but their side is not given. Add "
            f"--limit '{name}>{name}' if the truth is greater (a magnitude that is fainter), or "
            f"--limit '{name}<{name}' if it is less."
        )
    if source.undetected and source.side and (source.limit is None or len(source.side) > 1):
        raise ArmillaryError(
            f"Where {name} holds {preview(source.undetected)} it needs a limit from elsewhere, "
            f"on one side: --limit '{name}>COLUMN' or --limit '{name}>NUMBER'."
        )
    for partner in (source.error, source.limit):
        if isinstance(partner, str) and partner in schema.addresses:
            require_numbers([partner], schema, f"It is paired with {name}")


def require_numbers(names: Iterable[str], schema: Schema, remedy: str) -> None:
    if text := [name for name in names if not schema.is_numeric(name)]:
        kind = kind_of(schema.variable(text[0]).data)
        kind += "s" * (kind != "text")
        raise ArmillaryError(
            f"{schema.name} has {kind} in {preview(text)}, where numbers are needed. {remedy}. If "
            "it should be numeric, fix its cells of text, or declare them with `ingest --missing`."
        )


def _with_partners_codes(
    sources: dict[str, Source], rules: list[Rule], schema: Schema
) -> dict[str, Source]:
    """Apply the codes for missing values to the columns of errors and limits too."""
    partners = {name for source in sources.values() for name in source.partners} - set(sources)
    for rule in rules:
        if rule.option == "missing" and not rule.is_none and partners:
            for name in (m.column for m in schema.matches(rule.pattern) if m.column in partners):
                source = sources.get(name) or Source(name)
                sources[name] = source._replace(missing=(*source.missing, *_codes(rule)))
    return sources


# These options describe the columns themselves, so they apply whichever features are chosen.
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
    """Define the features: those of the options, else those `recorded`, else `default`."""
    wanted = listed(options.features)
    base = recorded_options(recorded, facts_only=bool(wanted))
    rules = rules_of(base, options)
    where, weighted_by = options.where or base.where, options.weights or base.weights
    condition = schema.condition(where) if where else None
    weights = quantity(weighted_by, schema) if weighted_by else None

    skipped = partners_of(rules, schema) | (
        {weights.name} if isinstance(weights, Column) else set()
    )
    if FILE in schema.addresses and not schema.is_numeric(FILE):
        skipped |= {FILE}  # so that `*` means the same for several files as for one
    remaining = [t for t in listed(base.features) if schema.matches(t) or _is_expression(t, schema)]
    if wanted := wanted or remaining:
        excluded = {m.column for text in listed(options.exclude) for m in schema.matches(text)}
        found = (_select(str(text), schema, skipped, excluded) for text in wanted)
        chosen = {item.name: item for items in found for item in items}
    else:
        chosen = {name: Feature(name, Column(name)) for name in default if name not in skipped}
    unwanted = [t for t in listed(base.exclude) if _named(t, chosen, schema)]
    chosen = _exclude(chosen, [*unwanted, *listed(options.exclude)], schema)
    if not chosen:
        numeric = [
            k for k, columns in schema.members.items() if any(map(schema.is_numeric, columns))
        ]
        raise ArmillaryError(
            f"Choose the features of {schema.name} with --features, which takes names, globs and "
            f"expressions. Its numeric columns: {preview(numeric, 60)}."
        )

    trees = distinct(item.tree for item in chosen.values())
    measured = dict.fromkeys(name for tree in trees for name in names_of(tree))
    require_numbers(measured, schema, "Leave it out with --exclude")
    others = [name for tree in (condition, weights) if tree for name in names_of(tree)]
    sources = apply_rules(new_sources([*measured, *others], schema), rules, schema, set(measured))
    items = _transformed(chosen, base.rules("transforms"), options.rules("transforms"), schema)
    return Features(items, sources, where, condition, weights)


def new_sources(names: Sequence[str], schema: Schema) -> dict[str, Source]:
    return {name: Source(name, schema.variable(name).unit) for name in names}


def quantity(text: str, schema: Schema) -> Node:
    """Parse an expression that must give a number for each row."""
    return _checked_quantity(schema.tree(text), text, schema)


def _checked_quantity(tree: Node, text: str, schema: Schema) -> Node:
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
    has_operator = re.search(r"[(\[/+]| [-*] ", text)
    if not names and looks_like_glob and not (has_operator or _is_expression(text, schema)):
        schema.lacks([text])
    return names


def _is_pattern(text: str, schema: Schema) -> bool:
    return is_glob(text) and not schema.exact(text.strip("`"))


def _select(text: str, schema: Schema, skipped: set[str], excluded: set[str]) -> list[Feature]:
    """The features that one name, glob or expression stands for.

    The vectors in an expression leave out the `excluded` columns, and its globs the `skipped` too.
    """
    text = text if text in schema.addresses else text.strip()
    if text not in schema.addresses and (bands := COLORS.fullmatch(text)):
        return _colors(bands[1], schema, skipped, excluded)
    names = columns_named(text, schema)
    if names and _is_pattern(text, schema):
        names = [name for name in names if name not in skipped]
        if not names:
            raise ArmillaryError(f"--features {text!r} matches only errors, flags or weights.")
    if names:
        return [Feature(name, Column(name)) for name in names]
    if len(parts := re.split(r"[,\s]+", text)) > 1 and all(map(schema.exact, parts)):
        raise ArmillaryError(
            f"--features {text!r} names several columns. Repeat the option for each."
        )
    if text.isdigit() and schema.is_positional:
        raise ArmillaryError(f"The columns of an array are named by position: write 'x{text}'.")
    tree = _checked_quantity(schema.tree_or_vector(text, skipped, excluded), text, schema)
    if isinstance(tree, Column | Vector):
        return [Feature(name, Column(name)) for name in names_of(tree)]
    elements = [Feature(name, tree, element=i) for i, name in enumerate(element_texts(text, tree))]
    return elements or [Feature(text, tree)]


def _colors(bands: str, schema: Schema, skipped: set[str], excluded: set[str]) -> list[Feature]:
    """Each band minus the next. `bands` lists columns, globs or vectors, with commas."""
    items = (_select(text, schema, skipped, excluded) for text in BAND.findall(bands))
    trees = [item.tree for item in chain.from_iterable(items) if item.name not in excluded]
    if len(trees) < 2 or not all(isinstance(tree, Column) for tree in trees):
        raise ArmillaryError(
            f"colors({bands}) needs two or more columns of magnitudes, as in "
            "--features 'colors(u, g, r, i, z)'."
        )
    return [Feature(f"{blue} - {red}", Call("-", (blue, red))) for blue, red in pairwise(trees)]


def _is_expression(text: str, schema: Schema) -> bool:
    try:
        return not isinstance(schema.tree_or_vector(text), Vector)
    except ArmillaryError:
        return False


def _named(pattern: str, items: Mapping[str, Feature], schema: Schema) -> set[str]:
    """The features that a pattern names: as columns, or by the text of their expressions."""
    if pattern == EVERY or pattern in items:
        return set(items) if pattern == EVERY else {pattern}
    fits = glob_matcher(pattern)
    expressions = {name for name in items if name not in schema.addresses and fits(name)}
    return expressions | ({match.column for match in schema.matches(pattern)} & items.keys())


def _exclude(items: dict[str, Feature], patterns: list[str], schema: Schema) -> dict[str, Feature]:
    dropped: set[str] = set()
    for pattern in patterns:
        named = _named(pattern, items, schema)
        if not named and not schema.matches(pattern):
            schema.lacks([pattern], " Check --exclude.")
        dropped |= named
    if items and dropped == items.keys():
        raise ArmillaryError(f"--exclude leaves none of the features {preview(items)}.")
    return {name: item for name, item in items.items() if name not in dropped}


def _transformed(
    items: dict[str, Feature], recorded: list[Rule], given: list[Rule], schema: Schema
) -> tuple[Feature, ...]:
    transforms = {name: "asinh" for name, item in items.items() if schema.cofactor(item.tree)}
    for rule in (*recorded, *given):
        named = _named(rule.pattern, items, schema)
        if not named and rule in given:
            raise ArmillaryError(f"{rule} matches none of the features: {preview(items)}.")
        transforms |= dict.fromkeys(named, rule.value.lower())
    return tuple(item._replace(transform=transforms.get(item.name, "")) for item in items.values())


def check_used(options: FeatureOptions, features: Features) -> None:
    """Refuse options that would have no effect, since they are probably mistakes."""
    sources = features.sources.values()
    if listed(options.limit) and not any(s.undetected or s.flag for s in sources):
        raise ArmillaryError(
            "--limit gives the side of limits, but no value is marked as one. "
            "Add --undetected 'mag_*=99' or --limit-flags 'mag_*=l_mag_*'."
        )
    if listed(options.error_floor) and not features.has_errors:
        raise ArmillaryError("--error-floor needs errors to add to. Give --errors or --ivar.")
