"""Damaged copies of good files, and the law that every parser must keep to."""

import re
import time
import traceback
import warnings
from contextlib import contextmanager

from hypothesis import settings
from hypothesis import strategies as st

from armillary.errors import ArmillaryError

PATIENCE = 10  # seconds of computing, where a parser needs milliseconds and a runaway hours
SIGNS = [*" \t\n\r,;|\"'#=!^\\-+.e*?[]{}%~\0\x1a\x85é\ufeff\u2028−٣²", "\r\n", '""', "\n\n"]
NUMBERS = ["0", "-1", "007", "1,5", "1e400", "nan", "inf", "2147483648", "9" * 19, "9" * 5000]
WORDS = st.sampled_from([*SIGNS, *NUMBERS, "", "NA", "true", "x"])
SLIPS = (LookupError, AttributeError, TypeError, ArithmeticError, StopIteration, RuntimeError)


def examples(share):
    """This share of the profile's examples."""
    return settings(max_examples=max(round(settings().max_examples * share), 1))


@st.composite
def mutated(draw, text, words=WORDS):
    """The text after a few slips of an editor or a disk."""
    random = draw(st.randoms(use_true_random=True))  # Hypothesis would favour the first places
    for _ in range(draw(st.integers(1, 3))):
        parts = random.choice([list, _tokens, _tokens, _lines])(text) or [""]
        at, other = random.randrange(len(parts)), random.choice(parts)
        word = draw(words)
        if random.random() < 0.1:
            del parts[at:]
        else:
            parts[at] = random.choice(["", word, word, parts[at] + word, parts[at] * 2, other])
        text = "".join(parts)
    return text


@contextmanager
def result_or_refusal():
    """The block ends quickly, with its own checks passed or with a short message."""
    start = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ArmillaryError as error:
        assert not _is_own_slip(error.__cause__), "a slip of ours is passed off as a bad file"
        assert max(map(len, str(error).splitlines())) < 2_000
    assert time.process_time() - start < PATIENCE


def _is_own_slip(cause):
    is_slip = isinstance(cause, SLIPS)
    return is_slip and "/armillary/" in traceback.extract_tb(cause.__traceback__)[-1].filename


def _tokens(text):
    return re.findall(r"(?s)[\w.]+|.", text)


def _lines(text):
    return text.splitlines(keepends=True)
