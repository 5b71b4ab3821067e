"""Name the options in a message as its reader would write them.

Messages are written once, with command-line flags. `--missing 'w=0'` is then shown as
`missing="w=0"` to a Python caller and as `missing = "w=0"` in a recipe, and advice about an option
that the caller lacks is left out. Text in quotes or backticks is never changed, and neither is
anything but a declared flag that stands as a word of its own.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple

from armillary.options import analysis, classifiers, data, models, regression
from armillary.options.base import Option, options_of

# While a message is respelled, each quotation in it is replaced by its number between two marks.
MARK = "\ue000"
QUOTATION = re.compile(rf"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*"|`[^`\n]*`)|{MARK}""")
MASKED = re.compile(rf"{MARK}(\d+){MARK}")
FLAG = re.compile(r"(?<![^\s(])--[a-z]+(?:-[a-z]+)*(?=[.,;:)]?(?:\s|$))")
FLAG_AND_WORD = re.compile(rf"({FLAG.pattern})(?: (?!--|\()(\S*[^\s.,;:)]))?")
SENTENCE_BREAK = re.compile(r"(?<=\.)( +|\n)(?=[A-Z]|--)")
CLAUSE_BREAK = re.compile(r"(; |, or )")
INGEST_FIRST = " Read the file with `ingest` first, which has more options for that."


class Caller(NamedTuple):
    """Who reads the messages, and which options they can give, if that is known."""

    style: Literal["python", "command", "recipe"]
    options: Iterable[Option] | None = None


class Spelled(Exception):
    """An error whose message is respelled whenever it is shown."""

    options: Iterable[Option] | None = None  # those of the Python function that was called

    def __str__(self) -> str:
        return spell(super().__str__(), self.options)


# One for the process, because the explorer and the workers' threads report errors too.
_callers: list[Caller] = []


@contextmanager
def called_by(caller: Caller) -> Iterator[None]:
    """Spell all messages for this caller, including that of an error on its way out."""
    _callers.append(caller)
    try:
        yield
    except Spelled as error:
        error.args = (str(error),)
        raise
    finally:
        _callers.pop()


def spell(message: str, options: Iterable[Option] | None = None) -> str:
    """Respell a message for the current caller: by default, a Python function with `options`."""
    if "--" not in message:
        return message
    style, options = _callers[-1] if _callers else Caller("python", options)
    own = {one.flag: one for one in options or ()}
    known = {**declared_flags(), **own}
    quotations: list[str] = []

    def mask(found: re.Match[str]) -> str:
        quotations.append(found[0])
        return f"{MARK}{len(quotations) - 1}{MARK}"

    def respell(found: re.Match[str]) -> str:
        if style == "command" or found[1] not in known:
            return found[0]
        return _as_keyword(found, known[found[1]], style, quotations)

    text = QUOTATION.sub(mask, message)
    if options is not None:
        text = _without_advice(text, known.keys() - own.keys())
    return MASKED.sub(lambda found: quotations[int(found[1])], FLAG_AND_WORD.sub(respell, text))


@cache
def declared_flags() -> Mapping[str, Option]:
    """Every shared option by its flag. Where two have one flag, the estimator's is given."""
    return {
        one.flag: one
        for module in (classifiers, analysis, data, models, regression)
        for group in vars(module).values()
        if isinstance(group, type) and group.__module__ == module.__name__
        for one in options_of(group).values()
    }


def _as_keyword(found: re.Match[str], option: Option, style: str, quotations: list[str]) -> str:
    """A flag, with the next word if that is its value, as a Python keyword or a recipe's key."""
    name, equals = (option.name, "=") if style == "python" else (option.flag[2:], " = ")
    word, rest = found[2] or "", found[0].removeprefix(found[1])
    if option.is_switch:
        value = "True" if style == "python" else "true"
    elif quoted := MASKED.fullmatch(word):
        value, rest = quotations[int(quoted[1])], ""
        value = value if '"' in value or "\\" in value else f'"{value[1:-1]}"'
    elif re.fullmatch(r"-?\d+(\.\d+)?", word):
        value, rest = word, ""
    elif word in (*option.choices, *data.TRANSFORMS) or word.isupper() or re.search(r"[\d/]", word):
        value, rest = f'"{word}"', ""
    else:
        return f"{name}{rest}" if found.start() == 0 else f"`{name}`{rest}"
    comma = "," if not rest and found.string.startswith(" --", found.end()) else ""
    return f"{name}{equals}{value}{comma}{rest}"


def _without_advice(text: str, lacking: set[str]) -> str:
    """Drop the clauses that name these flags, but not the first, which states the problem."""
    parts = ["", *SENTENCE_BREAK.split(text)]
    kept, dropped = "", set()
    for gap, sentence in zip(parts[::2], parts[1::2], strict=True):
        pieces = ["", *CLAUSE_BREAK.split(sentence)]
        clauses: list[str] = []
        for joint, clause in zip(pieces[::2], pieces[1::2], strict=True):
            if (kept or clauses) and (named := lacking.intersection(FLAG.findall(clause))):
                dropped |= named
            elif joint and not clauses:
                clauses.append(
                    f"Use {clause}" if clause[:2] == "--" else clause[:1].upper() + clause[1:]
                )
            else:
                clauses.append(joint + clause)
        if clauses:
            is_cut = sentence.endswith(".") and not clauses[-1].endswith(".")
            kept += gap + "".join(clauses) + "." * is_cut
    reading = {one.flag for one in options_of(data.TableOptions).values()}
    return kept + INGEST_FIRST * bool(dropped & reading)
