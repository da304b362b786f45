"""Refuse a use that would mislead, unless an option says that it is meant, and record that option.

Each such option is named `allow_…`. A check returns the names of those that let something pass, and
the store or the result lists them in its attr `allowed`. None changes a value, so none is part of a
store's identity.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from store.errors import InputError
from store.options import Options, option

if TYPE_CHECKING:
    import xarray as xr


class NotAllowed(InputError):
    """A use that would mislead, and that the user has not said is meant."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Applying(Options):
    """The option of everything that applies a probe or a direction to other prompts."""

    allow_other_settings: bool = option(
        False,
        "Use a probe or a direction though it was made with another revision, adapter, "
        "quantization, chat template or site.",
    )


def require(name: str, given: bool, problem: str) -> list[str]:
    """Refuse unless the option `name` was given, and return it as a list for `allowed_attr`."""
    if not given:
        raise NotAllowed(f"{problem} If you mean to go on as it is, pass `{name}=True`.")
    return [name]


def allowed_in(*stores: "xr.Dataset") -> list[str]:
    """Name the options that these stores or results record."""
    found = (one.attrs.get("allowed", []) for one in stores)
    # netCDF gives a list of one name back as that name.
    return [name for names in found for name in ([names] if isinstance(names, str) else names)]


def allowed_attr(*lists: Iterable[str]) -> dict[str, list[str]]:
    """Return the attr `allowed`, with every name in these lists, or no attr if there is none."""
    names = sorted({str(name) for names in lists for name in names})
    return {"allowed": names} if names else {}
