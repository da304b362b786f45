"""Layers and positions, however they are spelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import InputError
from store.axes import NAMED_POSITIONS, parse_layers, parse_positions

COMMAS = st.sampled_from([",", ", ", " ,,"])
RANGES = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 3)), min_size=1)


def test_layers_and_positions_are_parsed():
    assert parse_layers("spread", 30) == [2, 4, 13, 15, 17, 26, 28]
    assert (
        parse_layers(" 10-12, 4,2,4", 30) == parse_layers([2, 4, "10-12"], 30) == [2, 4, 10, 11, 12]
    )
    assert parse_positions("Last, -02,last") == ["last", "-2"]


@given(RANGES, COMMAS, st.sampled_from(["-", " - "]))
def test_ranges_hold_both_ends_and_stay_inside_the_model(ranges, comma, dash):
    words = [f"{start}{dash}{start + more}" if more else start for start, more in ranges]
    meant = sorted({start + i for start, more in ranges for i in range(more + 1)})
    for spec in (words, comma.join(map(str, words))):
        assert parse_layers(spec, meant[-1] + 1) == meant
        with pytest.raises(InputError, match="no layer"):
            parse_layers(spec, meant[-1])


@given(st.text("0123456789-, alspred²", max_size=8))
def test_any_layer_syntax_gives_real_layers_or_a_refusal(spec):
    try:
        layers = parse_layers(spec, 12)
    except InputError as error:
        assert "`layers=`" in str(error)
    else:
        assert layers == sorted(set(layers) & set(range(12))) != []
        assert parse_layers(",".join(map(str, layers)), 12) == layers


@given(
    st.lists(st.integers(-99, 99) | st.sampled_from([*NAMED_POSITIONS]), min_size=1, unique=True),
    COMMAS,
    st.sampled_from(["1-2", "1.5", "--1", "²", "lasts", "last first"]),
)
def test_positions_keep_their_order_and_one_bad_word_is_named(meant, comma, bad):
    words = [word.upper() if isinstance(word, str) else f"{word:04}" for word in meant]
    assert parse_positions(comma.join(words + words)) == list(map(str, meant))
    with pytest.raises(InputError, match=f"no position '{bad}'"):
        parse_positions([*words, bad])
