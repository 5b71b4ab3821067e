"""Which code is running."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.3.0"


@cache
def code_version() -> str:
    """The release and a digest of the source: the release alone would not tell checkouts apart."""
    digest = hashlib.sha256()
    for module in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"
