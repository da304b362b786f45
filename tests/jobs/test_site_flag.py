"""An analysis of one site equals that of a cube whose `activations` are that site's."""

import json

import numpy as np
import pytest
import xarray as xr

import analysis
import sbtrace
import store
from store.tokens import with_tokens


@pytest.fixture(scope="module")
def paths(model, tmp_path_factory):
    """Cubes of pairs and of questions, with every site."""
    root, asked = tmp_path_factory.mktemp("sites"), {"sites": "all", "layers": "1,2"}
    pairs = [sbtrace.read_prompts("pairs", limit=12), sbtrace.read_prompts("neutral", limit=20)]
    sbtrace.capture(model("llama"), pairs, tokens="user", out=root / "pairs", **asked)
    sbtrace.capture(
        model("llama"), "questions", limit=60, lens=True, out=root / "questions", **asked
    )
    return root / "pairs", root / "questions"


def moved(path):
    cube = store.open(path)
    cube = cube.assign(activations=cube.mlp)
    if "tokens" not in cube.attrs:
        return cube
    tokens = store.tokens_of(cube)
    return with_tokens(cube, tokens.assign(activations=tokens.mlp))


@pytest.mark.parametrize("way", [{}, {"pool": "mean"}, {"method": "mlp"}])
@pytest.mark.slow
def test_a_probe_is_fitted_at_a_site_and_remembers_it(paths, model, tmp_path, way):
    found = analysis.probe(paths[0], site="mlp", shuffles=0, save=tmp_path / "probe", **way)
    xr.testing.assert_allclose(found, analysis.probe(moved(paths[0]), shuffles=0, **way))
    probe = store.read_detector(tmp_path / "probe")
    assert probe.site == found.attrs["site"] == "mlp"

    asked = {"prompts": "matched", "limit": 3}
    cube = sbtrace.capture(model("llama"), sites="all", tokens="user", **asked)
    if way.get("pool"):
        tokens = store.tokens_of(cube).mlp.sel(layer=probe.layer)
        expected = [probe(own.values) for _, own in tokens.groupby("prompt")]
    else:
        expected = probe(cube.mlp.sel(layer=probe.layer, position="last").values)
    for scored in (cube, sbtrace.capture(model("llama"), detector=probe, **asked)):
        np.testing.assert_allclose(analysis.score(probe, scored).logit, expected, atol=1e-3)


def test_transfer_and_compare_read_the_site(paths, command, tmp_path):
    flags = ["--site", "mlp", "--k", 4, "--json", "--save-alignment", tmp_path / "alignment"]
    found = json.loads(command("transfer", paths[0], paths[0], *flags)[1])
    expected = analysis.transfer(moved(paths[0]), moved(paths[0]), k=4)
    assert found["aligned"]["estimate"] == pytest.approx(expected.aligned[0])
    alignment = store.Alignment.load(tmp_path / "alignment")
    with pytest.raises(sbtrace.InputError, match="alignment is of mlp"):
        alignment.carry(analysis.fit_probe(paths[0], layer=alignment.source_layer))

    cube = store.open(paths[0])
    flipped = cube.assign(mlp=-cube.mlp)
    np.testing.assert_allclose(analysis.compare(cube, flipped, site="mlp").cosine, -1)
    np.testing.assert_allclose(analysis.compare(cube, flipped).cosine, 1)


def test_an_audit_reads_the_site_that_is_named_or_its_detectors(paths):
    expected = analysis.audit(moved(paths[1]), shuffles=19)
    xr.testing.assert_allclose(analysis.audit(paths[1], site="mlp", shuffles=19), expected)
    assert not analysis.audit(paths[1], shuffles=19).equals(expected)
    assert "lens_correct" not in expected

    probe = analysis.fit_probe(paths[0], layer=1, site="mlp")
    assert analysis.audit(paths[1], detector=probe, shuffles=19).attrs["site"] == "mlp"
    with pytest.raises(sbtrace.InputError, match="reads one site"):
        analysis.audit(paths[1], detector=probe, site="residual")


def test_an_array_is_read_only_as_its_own_site(paths):
    cube = store.open(paths[0])
    probe = analysis.fit_probe(cube.mlp, layer=1)
    assert probe.site == "mlp"
    with pytest.raises(sbtrace.InputError, match="needs `mlp`"):
        analysis.score(probe, cube.activations)
    with pytest.raises(sbtrace.InputError, match="needs `activations`"):
        analysis.score(analysis.fit_probe(cube, layer=1), cube.mlp)


def test_a_missing_site_is_named_with_the_remedy(command, folder, tmp_path):
    line = ["--model", folder("llama"), "--prompts", "pairs", "--limit", 6, "--out", tmp_path / "c"]
    assert command("extract", *line, "--sites", "attention")[0] == 0
    assert "Give --site attention" in command("probe", tmp_path / "c")[2]
    assert command("probe", tmp_path / "c", "--site", "attention", "--shuffles", 0)[0] == 0
