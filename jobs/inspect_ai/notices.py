"""Collect the warnings about one sample, so that they are kept with its score."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("sbtrace")


@contextmanager
def collected(said: set[str]) -> Iterator[list[str]]:
    """Gather this thread's warnings. Each kind is also logged once, and then noted in `said`."""
    thread, found = threading.get_ident(), list[str]()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        found.append(without_flags(record.getMessage()))
        kind = str(record.msg).partition(". ")[0]
        is_new = kind not in said
        said.add(kind)
        record.msg, record.args = found[-1], ()
        return is_new

    log.addFilter(collect)
    try:
        yield found
    finally:
        log.removeFilter(collect)


def without_flags(message: str) -> str:
    """Drop the advice about a command's flags and a cube's attrs, since a scorer has neither."""
    first, *rest = re.split(r"(?<=\.) (?=[A-Z`])", message)
    return " ".join([first, *(one for one in rest if not re.search(r" --\w|attr `", one))])
