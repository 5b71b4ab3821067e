"""Text that a spreadsheet would run as a formula. CSV holds it behind an apostrophe."""

from typing import Any

import pyarrow.compute as pc

# A spreadsheet runs a cell that starts so, quoted or not. Signed numbers and angles are harmless.
FORMULA = r"(\s*[=@]|[\t\r]|\s*[+-].*[^0-9.: ])"


def escaped(text: Any) -> Any:
    """Mark each formula as text. One that has an apostrophe of its own gets another."""
    is_formula = pc.match_substring_regex(text, f"(?s)^'*{FORMULA}")
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def unescaped(text: Any) -> Any:
    """The reverse of `escaped`."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    is_escaped = pc.match_substring_regex(text, f"(?s)^'+{FORMULA}")
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(text, 1), text)
