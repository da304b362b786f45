"""Collect the warnings about one sample, so that they are kept with its score."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("sbtrace")


@contextmanager
def collected(said: set[str] | None = None) -> Iterator[list[str]]:
    """Gather this thread's warnings. With `said`, a kind that is not yet in it is logged too."""
    thread, found = threading.get_ident(), list[str]()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        found.append(without_flags(record.getMessage()))
        kind = found[-1].partition(". ")[0]
        if said is None or kind in said:
            return False
        said.add(kind)
        record.msg, record.args = found[-1], ()
        return True

    log.addFilter(collect)
    try:
        yield found
    finally:
        log.removeFilter(collect)


def without_flags(message: str) -> str:
    """Drop the advice about a command's flags and a cube's attrs, since a scorer has neither."""
    first, *rest = re.split(r"(?<=\.) (?=[A-Z`])", message)
    return " ".join([first, *(one for one in rest if not re.search(r" --\w|attr `", one))])
