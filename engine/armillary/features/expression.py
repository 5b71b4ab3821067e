"""Parses features, weights and conditions into trees. Python's `eval` never sees their text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, islice
from typing import Any, NoReturn, TypeAlias

from armillary.errors import ArmillaryError, preview
from armillary.features.angles import MAX_ORDER

MAX_CHARACTERS = 100_000
MAX_DEPTH = 150
MAX_OPERANDS = 200_000

# These turn a vector into one value for each row. Given several values, min and max choose one.
REDUCTIONS = ("sum", "mean", "median", "std", "min", "max")
# These may leave out their first two values, which are then the table's own position.
SKY_FUNCTIONS = {"separation": 4, "healpix": 3}
FUNCTIONS = {
    **dict.fromkeys(["abs", "sqrt", "exp", "log", "log2", "log10", "log1p", "asinh"], 1),
    **dict.fromkeys(["sin", "cos", "tan", "atan", "radians", "degrees"], 1),
    **dict.fromkeys(["isnull", "dmy", "mdy", "hms", "dms"], 1),
    **dict.fromkeys(REDUCTIONS, 1),
    "bitand": 2,
    "where": 3,
    **SKY_FUNCTIONS,
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
CONDITIONS = (*COMPARISONS, "and", "or", "not", "isnull")

_SYNONYMS = {"=": "==", "&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
_FUNCTION_SYNONYMS = {
    "ln": "log",
    "arcsinh": "asinh",
    "arctan": "atan",
    "isnan": "isnull",
    "if": "where",
}
_PAIRWISE = {"min": "minimum", "max": "maximum"}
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
      | (?P<sign>\*\*|[=!<>]=|&&|\|\||[-+*/%<>=&|~!()\[\],:]|(?i:and|or|not|in)(?![\w.]))
      | (?P<name>[^\W\d][\w.]*|`[^`]+`)
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<stray>\S)""",
    re.VERBOSE,
)
# Quoted text, or else a run of letters and wildcards that no operand follows.
_RUN = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|([\w*?][\w.*?-]*+)(?=(\s*[\w.(`'"])?)""")
_AFTER_OPERAND = re.compile(r"[\w)\]`]\s*$")


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    # Of a vector column: a position from 0, a label, or the bounds of a slice.
    element: int | str | tuple[int | None, ...] | None = None
    span: tuple[int, int] = field(default=(0, 0), compare=False, repr=False)  # in the text

    def __str__(self) -> str:
        return self.name if self.element is None else f"{self.name}[{self.element}]"


@dataclass(frozen=True, slots=True)
class Vector:
    """The columns that a matrix, a slice or a glob stands for. `Schema` finds them."""

    names: tuple[str, ...]
    span: tuple[int, int] = field(default=(0, 0), compare=False, repr=False)

    def __str__(self) -> str:
        return preview(self.names, 3)


@dataclass(frozen=True, slots=True)
class Call:
    """An operator, "negative" or a function. "and" and "or" take any number of operands."""

    operator: str
    operands: tuple["Node", ...]


Node: TypeAlias = Column | Vector | Call | int | float | str


def parse(text: str, is_glob: Callable[[str], object] | None = None) -> Node:
    """Parse an expression. With `is_glob`, it may hold globs such as `CD*` without backticks.

    A run such as `a*b`, which is a product too, is a glob only if `is_glob` says so.
    """
    if len(text) > MAX_CHARACTERS:
        raise ArmillaryError(f"An expression may have at most {MAX_CHARACTERS:,} characters.")

    def hidden(found: re.Match[str]) -> str:
        run, before = found[1], text[max(found.start() - 9, 0) : found.start()]
        if not (run and is_glob and re.search(r"[*?]", run) and re.search(r"\w", run)):
            return found[0]
        multiplies = found[2] or (run[0] == "*" and _AFTER_OPERAND.search(before))
        return run if multiplies or (_is_readable(run) and not is_glob(run)) else "_" * len(run)

    tree = _Parser(text, _RUN.sub(hidden, text)).whole()
    _check_size(tree)
    return tree


def _is_readable(text: str) -> bool:
    try:
        parse(text)
    except ArmillaryError:
        return False
    return True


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


def leaves_of(node: Node | None, reduced: bool = True) -> Iterator[Column | Vector]:
    """The columns and vectors in a tree. With `reduced=False`, not those within a reduction."""
    if isinstance(node, Column | Vector):
        yield node
    elif isinstance(node, Call) and (reduced or node.operator not in REDUCTIONS):
        for operand in node.operands:
            yield from leaves_of(operand, reduced)


def free_vectors(node: Node | None) -> list[Vector]:
    """The vectors that no reduction encloses. A tree that has any is itself a vector."""
    return [leaf for leaf in leaves_of(node, reduced=False) if isinstance(leaf, Vector)]


def names_of(node: Node | None) -> list[str]:
    """The names of the columns in a tree, each once, in order of first use."""
    if isinstance(node, Column):
        return [node.name]
    each = (leaf.names if isinstance(leaf, Vector) else [leaf.name] for leaf in leaves_of(node))
    return list(dict.fromkeys(chain.from_iterable(each)))


def distinct(trees: Iterable[Node]) -> list[Node]:
    """Each tree once. Thousands of features may share one vector's tree, which is slow to walk."""
    return list({id(tree): tree for tree in trees}.values())


def element_texts(text: str, tree: Node) -> list[str]:
    """An expression for each element of a vector: `CD3 / 5` and `CD4 / 5` for `CD* / 5`."""
    vectors = sorted({vector.span: vector.names for vector in free_vectors(tree)}.items())
    if not vectors:
        return []
    edges = [0, *(edge for span, _ in vectors for edge in span), len(text)]
    around = [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return [
        "".join(chain(*zip(around, [*map(quoted, names), ""], strict=True)))
        for names in zip(*(names for _, names in vectors), strict=True)
    ]


def quoted(name: str) -> str:
    """A column's name as an expression."""
    is_plain = re.fullmatch(r"[^\W\d][\w.]*(\[\d+\])?", name)
    return name if is_plain and name.lower() not in (*_BINDING, *_TRUTHS) else f"`{name}`"


def numbers_of(node: Node | None) -> list[float]:
    if isinstance(node, Call):
        return [number for operand in node.operands for number in numbers_of(operand)]
    return [node] if isinstance(node, int | float) else []


def substitute(node: Node, replacement: Callable[[Column], Node]) -> Node:
    """The tree with each column replaced by what `replacement` returns for it."""
    if isinstance(node, Call):
        return Call(node.operator, tuple(substitute(part, replacement) for part in node.operands))
    if isinstance(node, Vector):
        return _zipped([replacement(Column(name)) for name in node.names], node)
    return replacement(node) if isinstance(node, Column) else node


def _zipped(parts: Sequence[Any], vector: Vector) -> Node:
    """One tree of vectors, from the trees of its elements, which may differ only in columns."""
    if all(isinstance(part, Column) for part in parts):
        return Vector(tuple(part.name for part in parts))
    forms = {(p.operator, len(p.operands)) if isinstance(p, Call) else p for p in parts}
    if len(forms) > 1:
        raise ArmillaryError(
            f"The model uses {vector} as one vector, so --column must compute all of them in the "
            "same way. Give one rule with a glob."
        )
    if not isinstance(parts[0], Call):
        return parts[0]
    operands = zip(*(part.operands for part in parts), strict=True)
    return Call(parts[0].operator, tuple(_zipped(alike, vector) for alike in operands))


def is_condition(node: Node) -> bool:
    return isinstance(node, Call) and node.operator in CONDITIONS


def to_json(node: Node) -> Any:
    if isinstance(node, Call):
        return [node.operator, *map(to_json, node.operands)]
    if isinstance(node, Vector):
        return {"vector": list(node.names)}
    return {"column": str(node)} if isinstance(node, Column) else node


def from_json(stored: Any) -> Node:
    if isinstance(stored, list):
        return Call(stored[0], tuple(map(from_json, stored[1:])))
    if isinstance(stored, dict):
        return Vector(tuple(stored["vector"])) if "vector" in stored else Column(stored["column"])
    return stored


class _Parser:
    """A precedence-climbing parser. `&`, `|` and `~` bind as loosely as in pandas' `query`."""

    def __init__(self, text: str, masked: str) -> None:
        """`masked` is the text with a name of the same length in place of each glob."""
        self.text = text
        self.tokens = list(_TOKEN.finditer(masked))[::-1]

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
        return token[0][1:-1] if token.lastgroup == "text" else self._named(*token.span(), depth)

    def _named(self, start: int, stop: int, depth: int) -> Node:
        word = self.text[start:stop]
        if self._sign() == "(":
            name = _FUNCTION_SYNONYMS.get(word.lower(), word.lower())
            if name not in FUNCTIONS:
                raise ArmillaryError(
                    f"{self.text!r} calls {word}, which is not one of the functions: "
                    f"{preview(FUNCTIONS, len(FUNCTIONS))}."
                )
            operands = self._list("()", depth)
            if name in _PAIRWISE and len(operands) > 1:
                return reduce(lambda left, right: Call(_PAIRWISE[name], (left, right)), operands)
            if len(operands) not in (FUNCTIONS[name], SKY_FUNCTIONS.get(name, 0) - 2):
                raise ArmillaryError(f"In {self.text!r}, {word} takes {FUNCTIONS[name]} value(s).")
            if name == "healpix" and operands[-1] not in range(MAX_ORDER + 1):
                raise ArmillaryError(
                    f"In {self.text!r}, the last value of {word} must be an order from 0 to "
                    f"{MAX_ORDER}. Order 6 has an Nside of 64."
                )
            return Call(name, operands)
        if self._take("["):
            element = self._element(depth + 1)
            stop = self.tokens[-1].end() if self.tokens else stop
            self._expect("]")
            return Column(word.strip("`"), element, (start, stop))
        return _TRUTHS.get(word.lower(), Column(word.strip("`"), span=(start, stop)))

    def _element(self, depth: int) -> Any:
        parts: list[Any] = []
        while not parts or self._take(":"):
            parts.append(None if self._sign() in (":", "]") else self._operand(depth))
        if len(parts) == 1 and isinstance(parts[0], int | str):
            return parts[0]
        if len(parts) != 2 or not all(isinstance(part, int | None) for part in parts):
            self._fail("a whole number, a slice such as 10:400, or a quoted label in the brackets")
        return tuple(parts)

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
