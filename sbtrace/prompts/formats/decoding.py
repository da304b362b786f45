"""Turn the bytes of a text file into text."""

import math
import re

from charset_normalizer import CharsetMatch, from_bytes

from sbtrace.prompts.records import listing, notice
from store import InputError

# These are the encodings that need not be named, in order of preference. One single-byte code page
# is all that can be offered, because a short file does not tell such code pages apart.
USUAL = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
WITHOUT_BOM = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
NOT_PLAIN = re.compile(r"[^\t-\r -~]")  # This matches all but printable ASCII and whitespace.
# Nearly any bytes are valid Windows-1252, but Western text has no three such characters in a row.
NOT_WESTERN = re.compile(r"[^\x00-\x7f“”‘’«»…–—\xa0]{3}")
REMEDY = "name the file's encoding with --encoding, or save it as UTF-8 (in Excel: CSV UTF-8)."


def decode(data: bytes, name: str, encoding: str | None) -> str:
    """Return a file's text, with a notice that shows some words wherever they could be wrong.

    A file that has a byte-order mark (BOM), or that is UTF-8 and not just ASCII, shows its own
    encoding. It is read that way even if `encoding` names another, which may be meant for another
    file of the same run.
    """
    found = _detect(data)
    if found is not None and (found.bom or found.encoding == "utf_8"):
        text = str(found).lstrip("\ufeff")
        if encoding and data.decode(encoding, "replace").lstrip("\ufeff") != text:
            own = _label(found.encoding)
            _show_words(text, name, f"{own}, not as --encoding {encoding}", "save it as UTF-8.")
    elif encoding:
        text = _decode_as(data, name, encoding).lstrip("\ufeff")
        _show_words(text, name, encoding, REMEDY)
    elif found is not None and not (found.encoding == "cp1252" and NOT_WESTERN.search(str(found))):
        text = str(found)
        _show_words(text, name, _label(found.encoding), REMEDY)
    else:
        raise InputError(f"{name} is not in UTF-8, UTF-16, UTF-32 or Windows-1252, so {REMEDY}")
    _check_text(text, name)
    return text if "\n" in text else text.replace("\r", "\n")


def _detect(data: bytes) -> CharsetMatch | None:
    """Return the best of the readings that charset-normalizer finds, or None if there is none."""
    # Nearly any bytes are valid UTF-16, but a real file has zero bytes in its line breaks.
    allowed = USUAL + WITHOUT_BOM if b"\0" in data else USUAL
    matches = from_bytes(data, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    # The library's own threshold and ranking take symbols for noise, so they refuse "5 €" and turn
    # the UTF-8 "£5" into "Â£5". Counting ASCII never puts Windows-1252 above valid UTF-8.
    return min(
        matches,
        key=lambda match: (-_ascii_share(match), allowed.index(match.encoding)),
        default=None,
    )


def _ascii_share(match: CharsetMatch) -> float:
    """Return the share of plain ASCII at the start of a reading, with a penalty for zero bytes."""
    start = str(match)[:100]
    return (len(NOT_PLAIN.sub("", start)) - 2 * start.count("\0")) / max(len(start), 1)


def _decode_as(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{name}, line {line}: the bytes do not fit --encoding {encoding}. "
            "Name the encoding that the file was saved in, or save it as UTF-8."
        ) from None


def _label(encoding: str) -> str:
    return encoding.upper().replace("CP", "Windows-").replace("_", "-")


def _show_words(text: str, name: str, how: str, remedy: str) -> None:
    """Log the words that are furthest from plain ASCII, since a wrong encoding shows in those."""
    if NOT_PLAIN.search(text):
        words = filter(NOT_PLAIN.search, dict.fromkeys(re.split(r"[\t-\r ]+", text)))
        ranked = sorted(words, key=lambda word: -len(NOT_PLAIN.findall(word)))
        notice(f"{name}: read as {how}, giving {listing(ranked, 5)}. If that is wrong, {remedy}")


def _check_text(text: str, name: str) -> None:
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InputError(
            f"{name}, line {line}: a zero byte is not a character of text. Remove it, or {REMEDY}"
        )
    if text.startswith("```") and text.rstrip().endswith("```"):
        raise InputError(f"{name} is wrapped in a Markdown code fence. Remove the two ``` lines.")
