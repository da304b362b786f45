"""Bytes to text."""

import codecs
import re

from sbtrace.prompts.records import listing, notice
from store import InputError

# UTF-32's mark begins with UTF-16's, so it goes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Nearly any bytes decode as Windows-1252. These are the traces that other code pages leave in it.
NOT_WESTERN = re.compile(
    r"[^\x00-\x7f“”‘’«»…–—\xa0]{3}"
    r"|[\ufffdƒ†‡ˆ‰‹›ŽžŠš˜¤¦¨¯¸]"
    r"|[a-z][À-ÖØ-Þ]"
    r"|[A-Za-z][¡¢£¥©ª¬±¹³¼½¾¿‚„•][a-z]"
    r"|[ÂÃâ][\x80-\xbf€]"
)


def decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in MARKS.items() if data.startswith(mark)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", errors="replace")
        line = data.count(b"\n", 0, error.start) + 1
        # Some valid UTF-8 among the rest means that two files were joined, or one was cut short.
        if encoding or NOT_WESTERN.search(text) or not data.decode(errors="ignore").isascii():
            raise InputError(
                f"{name}, line {line}: the text is not UTF-8, and its encoding cannot be told for "
                "sure. Save the file as UTF-8 (in Excel: CSV UTF-8)."
            ) from None
        words = listing(dict.fromkeys(w for w in text.split() if not w.isascii()), most=3)
        notice(f"{name}: read as Windows-1252, giving {words}. If that is wrong, save it as UTF-8.")
    text = text.lstrip("\ufeff")
    if text.startswith("```") and text.rstrip().endswith("```"):
        raise InputError(f"{name} is wrapped in a Markdown code fence. Remove the two ``` lines.")
    return text if "\n" in text else text.replace("\r", "\n")
