"""Parses features, weights and conditions into trees. Python's `eval` never sees their text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn, TypeAlias

from armillary.errors import ArmillaryError, preview

MAX_CHARACTERS = 100_000
MAX_DEPTH = 150
MAX_OPERANDS = 200_000

FUNCTIONS = {
    **dict.fromkeys(["abs", "sqrt", "exp", "log", "log2", "log10", "log1p", "asinh"], 1),
    **dict.fromkeys(["sin", "cos", "tan", "atan", "radians", "isnull", "dmy", "mdy"], 1),
    "bitand": 2,
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
CONDITIONS = (*COMPARISONS, "and", "or", "not", "isnull")

_SYNONYMS = {"=": "==", "&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
_FUNCTION_SYNONYMS = {"ln": "log", "arcsinh": "asinh", "arctan": "atan", "isnan": "isnull"}
_TRUTHS = {"true": 1, "false": 0}
_BINDING = {
    "or": 1,
    "and": 2,
    **dict.fromkeys([*COMPARISONS, "in", "not"], 4),
    **dict.fromkeys("+-", 5),
    **dict.fromkeys("*/%", 6),
    "**": 8,
}
_TOKEN = re.compile(
    r"""(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<sign>\*\*|[=!<>]=|&&|\|\||[-+*/%<>=&|~!()\[\],]|(?i:and|or|not|in)(?![\w.]))
      | (?P<name>[^\W\d][\w.]*|`[^`]+`)
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<stray>\S)""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    element: int | str | None = None  # of a vector column: a position from 0, or a label

    def __str__(self) -> str:
        return self.name if self.element is None else f"{self.name}[{self.element}]"


@dataclass(frozen=True, slots=True)
class Call:
    """An operator, "negative" or a function. "and" and "or" take any number of operands."""

    operator: str
    operands: tuple["Node", ...]


Node: TypeAlias = Column | Call | int | float | str


def parse(text: str) -> Node:
    if len(text) > MAX_CHARACTERS:
        raise ArmillaryError(f"An expression may have at most {MAX_CHARACTERS:,} characters.")
    tree = _Parser(text).whole()
    _check_size(tree)
    return tree


def _check_size(tree: Node) -> None:
    """Refuse a huge tree. It can be far larger than its text, since `1 < x < 2` holds `x` twice."""
    level, room = [tree], MAX_OPERANDS
    for _ in range(MAX_DEPTH + 1):
        below = (part for node in level if isinstance(node, Call) for part in node.operands)
        if not (level := list(islice(below, room + 1))):
            return
        if (room := room - len(level)) < 0:
            raise ArmillaryError(f"An expression may unfold to at most {MAX_OPERANDS:,} operands.")
    _refuse_depth()


def _refuse_depth() -> NoReturn:
    raise ArmillaryError(f"An expression may chain or nest at most {MAX_DEPTH} steps.")


def columns_of(node: Node | None) -> Iterator[Column]:
    if isinstance(node, Column):
        yield node
    elif isinstance(node, Call):
        for operand in node.operands:
            yield from columns_of(operand)


def names_of(node: Node | None) -> list[str]:
    """The names of the columns in a tree, each once, in order of first use."""
    if isinstance(node, Column):
        return [node.name]
    return list(dict.fromkeys(column.name for column in columns_of(node)))


def numbers_of(node: Node | None) -> list[float]:
    if isinstance(node, Call):
        return [number for operand in node.operands for number in numbers_of(operand)]
    return [node] if isinstance(node, int | float) else []


def substitute(node: Node, replacement: Callable[[Column], Node]) -> Node:
    """The tree with each column replaced by what `replacement` returns for it."""
    if isinstance(node, Call):
        return Call(node.operator, tuple(substitute(part, replacement) for part in node.operands))
    return replacement(node) if isinstance(node, Column) else node


def is_condition(node: Node) -> bool:
    return isinstance(node, Call) and node.operator in CONDITIONS


def to_json(node: Node) -> Any:
    if isinstance(node, Call):
        return [node.operator, *map(to_json, node.operands)]
    return {"column": str(node)} if isinstance(node, Column) else node


def from_json(stored: Any) -> Node:
    if isinstance(stored, list):
        return Call(stored[0], tuple(map(from_json, stored[1:])))
    return Column(stored["column"]) if isinstance(stored, dict) else stored


class _Parser:
    """A precedence-climbing parser. `&`, `|` and `~` bind as loosely as in pandas' `query`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))[::-1]

    def whole(self) -> Node:
        node = self._expression(0, 0)
        if self.tokens:
            self._fail("an operator")
        return node

    def _expression(self, binding: int, depth: int) -> Node:
        node = self._operand(depth + 1)
        while _BINDING.get(sign := self._sign(), 0) > binding:
            depth += 1
            if sign in ("and", "or"):
                operands = [node]
                while self._take(sign):
                    operands.append(self._expression(_BINDING[sign], depth))
                node = Call(sign, tuple(operands))
            elif sign in ("in", "not"):
                node = self._membership(node, depth)
            elif sign in COMPARISONS:
                node = self._comparisons(node, depth)
            else:
                self.tokens.pop()
                # A power binds to the right, and its exponent may have a sign.
                node = Call(sign, (node, self._expression(min(_BINDING[sign], 7), depth)))
        return node

    def _comparisons(self, left: Node, depth: int) -> Node:
        links = []
        while (sign := self._sign()) in COMPARISONS:
            self.tokens.pop()
            right = self._expression(_BINDING[sign], depth)
            links.append(Call(sign, (left, right)))
            left = right
        return links[0] if len(links) == 1 else Call("and", tuple(links))

    def _membership(self, left: Node, depth: int) -> Node:
        negated = self._take("not")
        self._expect("in")
        choices = self._list("[]" if self._sign() == "[" else "()", depth)
        found = Call("or", tuple(Call("==", (left, choice)) for choice in choices))
        return Call("not", (found,)) if negated else found

    def _list(self, brackets: str, depth: int) -> tuple[Node, ...]:
        self._expect(brackets[0])
        items = [self._expression(0, depth)]
        while self._take(",") and self._sign() != brackets[1]:
            items.append(self._expression(0, depth))
        self._expect(brackets[1])
        return tuple(items)

    def _operand(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            _refuse_depth()
        if self._take("not"):
            return Call("not", (self._expression(3, depth),))
        if self._take("+"):
            return self._expression(7, depth)
        if self._take("-"):
            node = self._expression(7, depth)
            return -node if isinstance(node, int | float) else Call("negative", (node,))
        if self._take("("):
            node = self._expression(0, depth)
            self._expect(")")
            return node
        if not self.tokens or self.tokens[-1].lastgroup in ("sign", "stray"):
            self._fail("a column, a number or quoted text")
        token = self.tokens.pop()
        if token.lastgroup == "number":
            is_whole = token[0].isdigit() and len(token[0]) <= 20 and int(token[0]) < 2**64
            return int(token[0]) if is_whole else float(token[0])
        return token[0][1:-1] if token.lastgroup == "text" else self._named(token[0], depth)

    def _named(self, word: str, depth: int) -> Node:
        if self._sign() == "(":
            name = _FUNCTION_SYNONYMS.get(word.lower(), word.lower())
            if name not in FUNCTIONS:
                raise ArmillaryError(
                    f"{self.text!r} calls {word}, which is not one of the functions: "
                    f"{preview(FUNCTIONS, len(FUNCTIONS))}."
                )
            operands = self._list("()", depth)
            if len(operands) != FUNCTIONS[name]:
                raise ArmillaryError(f"In {self.text!r}, {word} takes {FUNCTIONS[name]} value(s).")
            return Call(name, operands)
        if self._take("["):
            element = self._operand(depth + 1)
            if not isinstance(element, int | str):
                self._fail("a whole number or a quoted label in the brackets")
            self._expect("]")
            return Column(word.strip("`"), element)
        return _TRUTHS.get(word.lower(), Column(word.strip("`")))

    def _sign(self) -> str:
        if not self.tokens or self.tokens[-1].lastgroup != "sign":
            return ""
        sign = self.tokens[-1][0].lower()
        return _SYNONYMS.get(sign, sign)

    def _take(self, sign: str) -> bool:
        return self._sign() == sign and bool(self.tokens.pop())

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            self._fail(repr(sign))

    def _fail(self, expected: str) -> NoReturn:
        place = repr(self.text[self.tokens[-1].start() :][:20]) if self.tokens else "the end"
        remedy = "Put backticks around a column name that holds spaces or signs."
        if self._sign() == ",":
            remedy = f"Give one expression at a time: repeat the option, or use a list. {remedy}"
        raise ArmillaryError(
            f"Cannot read {self.text[:200]!r}: expected {expected} at {place}. {remedy}"
        )
