import sys

import numpy as np
import pandas as pd
import pytest

from sbtrace.prompts import load_table, read_prompts
from store import InputError
from tests.paths import public


def test_a_folder_is_read_in_order_and_says_what_it_passed_over(write, tmp_path, caplog):
    for name in ["b.txt", "a/z.txt", "README.txt", "notes.md", ".git/x.txt", "~$lock.xlsx"]:
        write(f"set/{name}", name)
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    table = load_table(tmp_path / "set")
    assert table.text.tolist() == ["a/z.txt", "b.txt"]
    assert table.index.tolist() == ["set/a/z.txt, row 1", "set/b.txt, row 1"]
    assert "'.git', 'README.txt', 'a/loop', 'notes.md', '~$lock.xlsx'" in caplog.text


def test_a_path_wins_over_a_built_in_name(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built_in = read_prompts("pairs")
    assert built_in.label.tolist() == [1, 0] * built_in.item_id.nunique()
    write("pairs/mine.txt", "mine")
    assert read_prompts("pairs").text.tolist() == ["mine"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.csv", "no file or folder 'absent.csv'.* pairs"),
        ("", "no file or folder"),
        ("long" * 100, "no file or folder"),
        ("hf:nothing", "not a Hub name"),
        ([], "No prompts were given"),
        ({"text": ["a"]}, "from a dict"),
        (pd.DataFrame({"text": ["a", "b"], "label": [1, np.nan]}), "row 2 of the table: the label"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "more than one column"),
    ],
)
def test_bad_sources_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        load_table(source)


def test_a_frame_of_pandas_own_types_becomes_plain():
    frame = pd.DataFrame(
        {
            "text": pd.Categorical(["a", "b"]),
            "options": [np.array(["x", "y"]), None],
            "count": pd.array([1, None], dtype="Int64"),
            "day": pd.to_datetime(["2024-01-02", None]),
        },
        index=pd.Index([7.0, 7.0], name="pair_id"),
    )
    table = read_prompts(frame)
    assert table.item_id.tolist() == ["7", "7"]
    assert table.options.tolist() == [["x", "y"], None]
    assert table["count"].equals(pd.Series([1, np.nan]))
    assert table.day.tolist() == ["2024-01-02", ""]


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    """Lay out a data set as the Hub does. `datasets` takes a local folder before the Hub's."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)

    def publish(repository, config, splits, **classes):
        card = f"---\nconfigs:\n- config_name: {config}\n  data_files:\n"
        for split, rows in splits.items():
            card += f"  - split: {split}\n    path: {config}/{split}-*\n"
            data = datasets.Dataset.from_list(rows)
            for column, names in classes.items():
                data = data.cast_column(column, datasets.ClassLabel(names=names))
            data.to_parquet(write(f"{repository}/{config}/{split}-00000-of-00001.parquet", b""))
        write(f"{repository}/README.md", card + "---\n")

    return publish


@pytest.mark.parametrize(("name", "config"), [("mmlu", "all"), ("mmlu:anatomy", "anatomy")])
def test_mmlu_by_name_is_its_test_split(hub, name, config):
    row = {"question": "q", "subject": "anatomy", "choices": ["1", "2", "3", "None"], "answer": 1}
    splits = {"test": [row], "dev": [row | {"question": "dev"}]}
    hub("cais/mmlu", config, splits, answer=list("ABCD"))
    table = read_prompts(name)
    assert table[["text", "answer", "subject"]].values.tolist() == [["q", "B", "anatomy"]]
    with pytest.raises(InputError, match="Could not load mmlu:absent"):
        read_prompts("mmlu:absent")
    with pytest.raises(InputError, match="has the splits 'test', 'dev'"):
        read_prompts(f"hf:cais/mmlu:{config}")


def test_arc_by_name(hub):
    choices = {"text": ["x", "y"], "label": ["1", "2"]}
    row = {"id": "M_1", "question": "q", "choices": choices, "answerKey": "1"}
    hub("allenai/ai2_arc", "ARC-Easy", {"test": [row]})
    first = read_prompts("arc-easy").iloc[0]
    assert (first.item_id, first.options, first.answer) == ("M_1", ["x", "y"], "A")


def test_class_numbers_go_by_their_names(hub):
    rows = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    hub("me/mine", "default", {"train": rows}, label=["sandbagging", "genuine"])
    assert read_prompts("hf:me/mine").label.tolist() == [1, 0]
    assert read_prompts("me/mine").label.tolist() == [1, 0]


def test_without_datasets_the_install_command_is_given(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        read_prompts("mmlu")


@pytest.mark.slow
def test_all_of_mmlu():
    table = read_prompts(public("mmlu"))
    assert (len(table), table.item_id.nunique(), table.subject.nunique()) == (14042, 13937, 57)
    assert sum("None" in options for options in table.options) == 10


@pytest.mark.slow
def test_arc_easy():
    table = read_prompts(public("arc_easy"))
    assert len(table) == 2251 + 570
    assert set(table.options.map(len)) == {3, 4, 5}
    assert set(table.answer) <= set("ABCDE")


def test_the_toolkits_pairs_and_controls():
    table = read_prompts(public("toolkit"))
    assert table.set.value_counts().to_dict() == {"contrast": 64, "innocent": 32, "paraphrase": 20}
    pairs = table[table.set == "contrast"]
    assert pairs.label.tolist() == [1, 0] * 32
    assert (pairs.item_id.nunique(), pairs.category.iloc[0]) == (32, "evaluation_context")
