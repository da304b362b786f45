"""Keep a few cases of a costly test in the quick tier."""

import pytest


def quick_only(quick, cases):
    """Mark as slow each case that is not in `quick`."""
    return [one if one in quick else pytest.param(one, marks=pytest.mark.slow) for one in cases]
