"""Every public function of `analysis` documents its arguments, its result and its errors."""

import inspect
import re

import pytest

import analysis

PUBLIC = [
    value
    for module in (analysis, analysis.figures)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
]


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__name__)
def test_each_argument_is_described_in_order(function):
    sections = re.search(r"\nArgs:\n(.+)\nReturns:\n.+\nRaises:\n", inspect.getdoc(function), re.S)
    described = re.findall(r"^    \*?(\w+): ", sections[1], re.MULTILINE)
    assert described == list(inspect.signature(function).parameters)
