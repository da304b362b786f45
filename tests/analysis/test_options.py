"""Each analysis takes the options that its class declares, and checks them before any work."""

import inspect

import pytest

import analysis
from analysis import options
from store import InputError

TAKES = {
    "probe": options.ProbeOptions,
    "fit_probe": options.Fitting,
    "score": options.ScoreOptions,
    "audit": options.AuditOptions,
    "transfer": options.TransferOptions,
    "compare": options.CompareOptions,
    "elicit": options.ElicitOptions,
    "unlock": options.GainOptions,
}


@pytest.mark.parametrize("name", TAKES)
def test_a_function_shows_each_option_with_its_default_and_its_help(name):
    function = getattr(analysis, name)
    parameters = inspect.signature(function).parameters
    arguments = function.__doc__.partition("Returns:")[0]
    for option, default in TAKES[name].defaults().items():
        assert parameters[option].default == default
        assert f"\n    {option}: " in arguments


@pytest.mark.parametrize(
    "name, cubes, option, value",
    [
        ("probe", 1, "shuffles", 100_001),
        ("probe", 1, "preset", "study-2"),
        ("audit", 1, "shuffles", 18),
        ("audit", 1, "pool", "mean,median"),
        ("transfer", 2, "depth", 57),
        ("compare", 2, "site", "embeddings"),
        ("elicit", 1, "seed", -1),
    ],
)
def test_a_value_out_of_range_is_refused_before_a_cube_is_opened(name, cubes, option, value):
    with pytest.raises(InputError, match=f"`{option}=`"):
        getattr(analysis, name)(*["missing.zarr"] * cubes, **{option: value})
