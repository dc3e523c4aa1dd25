"""An item's `embedding`: the site's own vector.

A record holds it as base64 of little-endian float32, which takes a sixth of the memory of Python floats.
"""

import base64
import re

import numpy as np

from warmstart.common.errors import BadEvent
from warmstart.schemas import limits

_DTYPE = np.dtype("<f4")
_BASE64_PATTERN = re.compile(r"(?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")


def parse_embedding(value: list[float] | str | None) -> str:
    """Return `value` in the form that records hold, or "" if it is empty. Raises BadEvent."""
    if not value:
        return ""
    with np.errstate(over="ignore"):
        vector = _parse_text(value.strip()) if isinstance(value, str) else np.array(value, _DTYPE)
    if len(vector) > limits.MAX_EMBEDDING_LENGTH:
        raise BadEvent(f"embedding has more than {limits.MAX_EMBEDDING_LENGTH} values")
    if not np.isfinite(vector).all():
        raise BadEvent("embedding has a value that is not a finite 32-bit number")
    return base64.b64encode(vector.tobytes()).decode()


def decode_embedding(embedding: str) -> np.ndarray:
    """Return the float32 values of a record's `embedding`."""
    return np.frombuffer(base64.b64decode(embedding), _DTYPE)


def get_embedding_length(embedding: str) -> int:
    """Return the number of values in a record's `embedding`, without decoding it."""
    return len(embedding) * 3 // 4 // _DTYPE.itemsize


def format_embedding(embedding: str) -> list[float]:
    """Return a record's `embedding` as the shortest decimals that parse to the same float32 values."""
    return list(map(float, decode_embedding(embedding).astype(str)))


def _parse_text(text: str) -> np.ndarray:
    """Parse base64, or numbers as pgvector, PostgreSQL or NumPy print them: `[1,2]`, `{1,2}` or `[1 2]`."""
    try:
        if _BASE64_PATTERN.fullmatch(text):
            return decode_embedding(text)
        numbers = text.strip("[]{}")
        return np.array(list(map(float, numbers.split("," if "," in numbers else None))), _DTYPE)
    except ValueError:
        raise BadEvent("embedding is not a list of numbers") from None
