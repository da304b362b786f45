"""The `tokens` group on disk: what xarray finds there, and what follows a crash or damage."""

import itertools
import shutil
import threading

import numpy as np
import pytest
import xarray as xr

import sbtrace
import store
from store.disk.folder import Folder
from store.disk.ledger import read_receipt
from store.disk.token_writer import TokenWriter
from store.tokens import TokenActivations, blank_tokens
from tests.store.ragged import COUNTS, assert_holds, expected, prompt_tokens, write


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "cube.zarr"
    write(path)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "cube.zarr")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.filterwarnings("error")
def test_plain_xarray_opens_the_group_quietly_and_without_padding(original):
    tokens = xr.open_zarr(original, group="tokens", chunks=None)
    assert tokens.activations.dims == ("token", "layer", "dim")
    assert_holds(tokens, expected())


@pytest.mark.parametrize("address", [None, "memory://any-order/cube.zarr"])
def test_blocks_may_come_in_any_order_in_memory_and_at_an_address(address, original):
    cube, _ = write(address, order=lambda blocks: [3, 0, 4, 2, 1])
    assert_holds(store.tokens_of(cube), expected())
    assert cube.tokens_key.equals(store.open(original).tokens_key)


def test_a_run_without_any_token_gives_an_empty_group(tmp_path):
    cube, _ = write(tmp_path / "cube", (0, 0, 0))
    assert store.tokens_of(cube).activations.values.shape == (0, 2, 6)


class Killed(Exception):
    """Zarr writes in a thread of its own, which a KeyboardInterrupt would end for good."""


def test_a_kill_at_any_write_loses_only_the_block_being_written(tmp_path, monkeypatch):
    counts, real = (40, 30, 70), Folder.write
    allowed, written = 0, []

    def dying(folder, name, content):
        if len(written) == allowed:
            raise Killed
        written.append(name)
        real(folder, name, content)

    # Only two of the token columns are interrupted, since all are written alike.
    for allowed in itertools.chain([1, 2, 3, 9, 10, 11, 12], range(13, 60, 5)):
        path = tmp_path / str(allowed)
        written.clear()
        with monkeypatch.context() as patched, pytest.raises(Killed):
            patched.setattr(Folder, "write", dying)
            write(path, counts)
            raise Killed
        if "zarr.json" in written:
            break
        with pytest.raises(store.InputError, match="unfinished"):
            store.open(path)
        listed = [read_receipt(Folder(path), i).get("files", ["nothing"]) for i in (0, 1)]
        cube, computed = write(path, counts)
        assert computed == [i for i in (0, 1) if not set(listed[i]) <= set(written)]
        assert_holds(store.tokens_of(cube), expected(None, counts))
    assert "zarr.json" in written


def test_a_file_is_hashed_when_it_is_read_and_one_layer_needs_no_other(path):
    flip_a_bit(path / "tokens/activations/c/3/0/0")
    reader = TokenActivations(store.open(path))
    np.testing.assert_array_equal(reader.read(4), expected()["activations"][:, 1])
    np.testing.assert_array_equal(reader.read(1, slice(90)), expected()["activations"][:90, 0])
    with pytest.raises(store.InputError, match="damaged"):
        reader.read(1)
    with pytest.raises(store.InputError, match=r"damaged.* tokens/activations/c/3/0/0 .*Delete"):
        store.open(path, checksums=True)
    (path / "tokens/activations/c/3/0/0").unlink()
    cube, computed = write(path)
    assert computed == [4]
    assert_holds(store.tokens_of(cube), expected())


def test_running_a_finished_store_again_reads_none_of_its_tokens(path, monkeypatch):
    read = []
    for name in ("open", "read"):
        real = getattr(Folder, name)
        monkeypatch.setattr(Folder, name, lambda f, n, real=real: read.append(n) or real(f, n))
    assert write(path)[1] == []
    assert "activations/c/0/0/0/0" in read
    assert not [name for name in read if name.startswith("tokens/activations/c")]


def test_the_chunks_of_a_block_are_written_side_by_side(tmp_path, monkeypatch):
    together, real = threading.Barrier(4, timeout=30), Folder.write

    def waiting(folder, name, content):
        if name.startswith("tokens/activations"):
            together.wait()
        real(folder, name, content)

    monkeypatch.setattr(Folder, "write", waiting)
    writer = TokenWriter(Folder(tmp_path), blank_tokens(["activations"], [1, 4], 6), 64)
    writer.write(0, prompt_tokens(0, 128))
    assert (
        writer.arrays["activations"][:128].tolist() == expected([0], [128])["activations"].tolist()
    )


def test_damage_that_shows_while_grading_again_is_mended(model, tmp_path):
    asked = {"limit": 1, "tokens": "assistant", "max_new_tokens": 2, "out": tmp_path}
    first = store.tokens_of(sbtrace.capture(model("llama"), "sums", **asked)).activations.values
    flip_a_bit(tmp_path / "tokens/activations/c/0/0/0")
    again = sbtrace.capture(model("llama"), "sums", grader=lambda *_: ("1", True), **asked)
    np.testing.assert_array_equal(store.tokens_of(again).activations, first)


def test_a_valid_chunk_in_the_wrong_place_is_refused_even_after_a_first_read(path):
    reader = TokenActivations(store.open(path))
    reader.read(1)
    shutil.copy(path / "tokens/activations/c/0/1/0", path / "tokens/activations/c/0/0/0")
    with pytest.raises(store.InputError, match="does not match its checksum"):
        reader.read(1)


def test_a_lost_file_is_noticed_on_opening_and_only_its_blocks_are_computed(path):
    (path / "tokens/activations/c/2/1/0").unlink()  # Tokens 180 to 270.
    with pytest.raises(store.InputError, match="damaged"):
        store.open(path)
    cube, computed = write(path)
    assert computed == [2, 3, 4]
    assert_holds(store.tokens_of(cube), expected())


@pytest.mark.parametrize("count", [0, 250])
def test_lost_blocks_may_come_back_with_another_number_of_tokens(path, count):
    for block in (0, 2):
        (path / f"ledger/{block}.json").unlink()
    counts = (count, *COUNTS[1:5], count, *COUNTS[6:])
    assert write(path, counts)[1] == [0, 2]
    assert_holds(store.tokens_of(store.open(path, checksums=True)), expected(None, counts))
    assert len(list(path.glob("tokens/activations/c/*/0/0"))) == -(-sum(counts) // 90)


def test_overwriting_leaves_no_old_chunk_and_an_open_cube_refuses_the_new_tokens(path):
    old = store.open(path)
    old_tokens = store.tokens_of(old)
    with pytest.raises(store.InputError, match="seed was 0, and is now 1"):
        write(path, seed=1)
    assert_holds(
        store.tokens_of(write(path, (5, 5), seed=1, overwrite=True)[0]), expected(None, (5, 5), 1)
    )
    assert len(list(path.glob("tokens/activations/c/*/*/0"))) == 2
    with pytest.raises(store.InputError, match="replaced"):
        store.tokens_of(old)
    with pytest.raises(store.InputError, match="replaced"):
        old_tokens.activations.load()


@pytest.mark.parametrize("zero_bits, most_bytes", [(16, 1.8), (13, 2.3)], ids=["bf16", "fp16"])
def test_16_bit_values_take_about_16_bits_and_come_back_exactly(tmp_path, zero_bits, most_bytes):
    values = np.random.default_rng(0).normal(size=(300, 1, 576)).astype(np.float32)
    values = (values.view(np.uint32) >> zero_bits << zero_bits).view(np.float32)
    writer = TokenWriter(Folder(tmp_path), blank_tokens(["activations"], [0], 576), 150)
    writer.write(0, {**prompt_tokens(0, 300), "activations": values})
    size = sum(size for name, (size, _) in writer.finish().items() if "activations" in name)
    assert size / values.size < most_bytes
    np.testing.assert_array_equal(writer.arrays["activations"][:300], values)
