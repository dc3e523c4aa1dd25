"""Splits text in any script into the words that items are compared by."""

import re
import unicodedata
from functools import cache

from warmstart.schemas import limits

# Scripts that leave no space between words, and Korean, whose words carry their particles.
_IDEOGRAPHS = "\u3005\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U000323af"
_UNSPACED_SCRIPTS = (
    f"{_IDEOGRAPHS}\u3041-\u3096\u30a1-\u30fa\u30fc\uac00-\ud7a3"  # Chinese, Japanese and Korean
    "\u0e01-\u0e4e\u0e81-\u0ecd\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3"  # Thai, Lao, Tibetan, Burmese and Khmer
)
# Marks that are written inconsistently: accents, Hebrew and Arabic vowels, soft hyphens and joiners.
_OPTIONAL_MARKS = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670\u00ad\u200c\u200d\ufe00-\ufe0f]"
)
_LETTER_FOLDING = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe", "_": " "})
_ASCII_WORD = re.compile("[a-z0-9]+")
_UNSPACED_RUN = re.compile(f"([{_UNSPACED_SCRIPTS}]+)")
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")


def split_words(text: str) -> list[str]:
    """Return the words of `text`, without case or accents.

    Scripts without spaces yield every character bigram and every single ideograph.
    """
    text = text[: limits.MAX_TEXT_LENGTH]
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    folded = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text)[: 4 * limits.MAX_TEXT_LENGTH].casefold())
    pieces = _UNSPACED_RUN.split(unicodedata.normalize("NFC", folded).translate(_LETTER_FOLDING))
    words = _compile_word_pattern().findall(" ".join(pieces[::2]))
    for run in pieces[1::2]:
        words += map(str.__add__, run, run[1:])
        words += _IDEOGRAPH.findall(run) if len(run) > 1 else [run]
    return words


def normalise_label(name: str) -> str:
    """Return `name` (an author, category, parent, type or language) as one case-folded NFC token."""
    return unicodedata.normalize("NFC", name).casefold()


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    # \w leaves out combining marks, which are the vowels of Indic scripts.
    marks = "".join(mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark)[0] == "M")
    return re.compile(rf"\w[\w{marks}]*")
