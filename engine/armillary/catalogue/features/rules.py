"""Applies the options that say how columns are read: codes, errors and limits."""

from collections.abc import Iterable, Mapping
from typing import Any

from armillary.catalogue.features.definition import Source
from armillary.catalogue.features.options import FeatureOptions, Rule, number_in
from armillary.catalogue.features.schema import Match, Schema, fill, kind_of
from armillary.errors import ArmillaryError, preview

PAIRING = ("errors", "ivar", "limit_flags", "limit")


def rules_of(recorded: FeatureOptions, given: FeatureOptions) -> list[Rule]:
    """The rules about sources, in the order in which they take effect."""
    options = ("missing", "undetected", *PAIRING, "error_floor")
    own = [rule._replace(recorded=True) for option in options for rule in recorded.rules(option)]
    return own + [rule for option in options for rule in given.rules(option)]


def matches_of(rule: Rule, schema: Schema) -> list[Match]:
    matches = schema.matches(rule.pattern)
    if not (matches or rule.recorded):
        schema.lacks([rule.pattern], f" Check {rule}.")
    return matches


def partners_of(rules: Iterable[Rule], schema: Schema) -> set[str]:
    """The columns that serve another as its errors, flags or limits."""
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
    """The sources as the rules describe them. Errors matter only for those in `measured`."""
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
            "it should be numeric, mend its stray cells, or name them with `ingest --missing`."
        )


def _with_partners_codes(
    sources: dict[str, Source], rules: list[Rule], schema: Schema
) -> dict[str, Source]:
    """Codes for missing values hold in columns of errors and of limits too."""
    partners = {name for source in sources.values() for name in source.partners} - set(sources)
    for rule in rules:
        if rule.option == "missing" and not rule.is_none and partners:
            for name in (m.column for m in schema.matches(rule.pattern) if m.column in partners):
                source = sources.get(name) or Source(name)
                sources[name] = source._replace(missing=(*source.missing, *_codes(rule)))
    return sources
