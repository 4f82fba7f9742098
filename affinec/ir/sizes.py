"""Sizes as users write them."""

import re
from fractions import Fraction

from affinec.errors import AffinecError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def bytes_of(text: str | int) -> int:
    """Bytes from `4096`, `8MiB` or `1.5 GB`."""
    match = _SIZE.fullmatch(str(text))
    if match:
        number, prefix, binary = match.groups()
        size = int(Fraction(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))
        if 0 < size < 1 << 62:
            return size
    raise AffinecError(f"{text!r} is not a size such as 4096, 8MiB or 1.5GB")
