"""A cube gets its own tokens, whatever was done to it, or it gets none."""

import pickle

import numpy as np
import pytest
import xarray as xr

import store
from store.tokens import TokenActivations, has_tokens
from tests.store.ragged import COUNTS, assert_holds, expected, write

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(scope="module", params=["in memory", "on disk"])
def cube(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("cube") / "c" if request.param == "on disk" else None)[0]


@pytest.fixture(scope="module")
def in_memory():
    return write(None)[0]


@pytest.mark.parametrize(
    "change, prompts",
    [
        (lambda cube: cube.isel(prompt=[8, 2, 0, 8]), [8, 2, 0, 8]),
        (lambda cube: cube.sel(prompt=5), [5]),
        (lambda cube: cube.isel(prompt=slice(4, None)).copy(deep=True), [4, 5, 6, 7, 8]),
        (lambda cube: xr.concat([cube.sel(prompt=[6]), cube.sel(prompt=[1])], "prompt"), [6, 1]),
        (lambda cube: cube.activations.sel(prompt=[4]).to_dataset(), [4]),
        (lambda cube: pickle.loads(pickle.dumps(cube.sel(prompt=[1]))), [1]),  # as Dask sends it
    ],
)
def test_a_selection_of_prompts_gets_their_tokens_in_its_order(cube, change, prompts):
    assert_holds(store.tokens_of(change(cube)), expected(prompts))


def test_new_labels_do_not_change_whose_tokens_a_prompt_gets(cube):
    tokens = store.tokens_of(cube.isel(prompt=[1, 0]).assign_coords(prompt=[0, 1]))
    assert_holds(tokens, expected([1, 0]) | {"prompt": np.repeat([0, 1], [40, 50])})


def test_a_selection_of_layers_carries_over_and_renumbered_layers_are_refused(cube):
    chosen = store.tokens_of(cube.sel(layer=4)).activations
    np.testing.assert_array_equal(chosen, expected()["activations"][:, [1]])
    for changed in (cube.assign_coords(layer=[0, 1]), cube.isel(dim=[0, 1])):
        with pytest.raises(store.InputError, match="no longer those of its tokens"):
            store.tokens_of(changed)


def test_a_cube_joined_from_two_runs_is_refused(cube):
    both = xr.concat([cube.sel(prompt=[0]), write(None, seed=1)[0].sel(prompt=[1])], "prompt")
    with pytest.raises(store.InputError, match="joined from several cubes"):
        store.tokens_of(both)


def test_exports_work_and_leave_the_tokens_behind(cube, tmp_path):
    cube.to_netcdf(tmp_path / "cube.nc")
    cube.to_zarr(tmp_path / "copy")
    for copy in (xr.load_dataset(tmp_path / "cube.nc"), store.open(tmp_path / "copy")):
        assert not has_tokens(copy)
        with pytest.raises(store.InputError, match="--tokens"):
            store.tokens_of(copy)
    store.tokens_of(cube).to_netcdf(tmp_path / "tokens.nc")
    assert_holds(xr.load_dataset(tmp_path / "tokens.nc"), expected())


def test_a_cube_that_xarray_opened_finds_its_tokens(tmp_path):
    write(tmp_path / "cube", (3, 4))
    chosen = xr.open_zarr(tmp_path / "cube").isel(prompt=[1])
    assert_holds(store.tokens_of(chosen), expected([1], (3, 4)))


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_that_a_user_wrote_in_any_order_is_paired_by_label(in_memory, tmp_path, version):
    shuffled = np.random.default_rng(0).permutation(sum(COUNTS))
    tokens = store.tokens_of(in_memory).isel(token=shuffled)
    in_memory.drop_vars("tokens_key").to_zarr(tmp_path / "own", zarr_format=version)
    tokens.to_zarr(tmp_path / "own", group="tokens", zarr_format=version)
    opened = store.open(tmp_path / "own")
    assert_holds(store.tokens_of(opened.sel(prompt=[5, 1])), expected([5, 1]))
    tokens.to_zarr(tmp_path / "own", group="tokens", zarr_format=version, mode="w")
    with pytest.raises(store.InputError, match="replaced"):
        store.tokens_of(opened)


def test_tokens_that_name_no_prompt_or_an_unknown_one_are_refused(in_memory):
    tokens = store.tokens_of(in_memory)
    with pytest.raises(store.InputError, match="do not say which prompt"):
        store.with_tokens(in_memory, tokens.drop_vars("prompt"))
    with pytest.raises(store.InputError, match="70 tokens have a `prompt` that is not"):
        store.with_tokens(in_memory, tokens.assign_coords(prompt=tokens.prompt + 1))


def test_the_chosen_parts_of_the_chosen_prompts_are_read_in_their_order(cube):
    reader, chosen = TokenActivations(cube, ["answer"]), [0, 1, 2, 5, 8, 4]
    wanted = expected(chosen)
    np.testing.assert_array_equal(
        reader.read(4, reader.rows(np.array(chosen))),
        wanted["activations"][wanted["part"] == "answer", 1],
    )
