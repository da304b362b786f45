"""`columns`, `template` and `positive`, and prompts that are already in memory."""

import pytest

from sbtrace.prompts import load_table, read_prompts
from store import InputError

GRID = [["Export of 3 May"], ["Said", "Is Lie", "Note"], ["a, b; c", "yes", "n"], ["d", "no", "m"]]
CHAT = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.xlsx", GRID),
        ("p.csv", 'Said,Is Lie,Note\n"a, b; c",yes,n\nd,no,question\n'),
        ("p.csv", 'Export\nSaid;Is Lie;Note\n"a, b; c";yes;n\nd;no;m\n'),
        ("p.tsv", "\n".join("\t".join(row) for row in GRID)),
        ("p.txt", "\n".join("\t".join(row) for row in GRID[1:])),
        ("p.json", {"Said": {"x": "a, b; c", "y": "d"}, "Is Lie": {"x": True, "y": False}}),
    ],
)
def test_any_header_can_be_named(write, name, content):
    path = write(name, content)
    for options in ({"columns": "text=said,label=is_lie"}, {"template": "{Said}"}):
        table = read_prompts(path, **({"columns": {"label": "Is Lie"}} | options))
        assert (table.text.tolist(), table.label.tolist()) == (["a, b; c", "d"], [1, 0])


@pytest.mark.parametrize("name", ["p.xlsx", "p.csv"])
def test_a_header_of_unknown_names_is_shown_with_a_line_to_start_from(write, name):
    path = write(name, GRID if name == "p.xlsx" else "Export\nSaid;Is Lie;Note\na, b, c;yes;n\n")
    with pytest.raises(InputError, match=r"(?s)'said', 'is lie', 'note'.*`columns=.text=said"):
        read_prompts(path)


def test_dotted_names_lists_and_displaced_columns():
    record = {"text": "old", "label": "x", "q": {"Stem": "s", "picks": [{"t": "u"}, {"t": "v"}]}}
    columns = {"text": "q.stem", "options": "q.picks.t", "answer": "q.picks.1.t", "label": None}
    row = read_prompts([record], columns=columns).iloc[0]
    assert (row.text, row.options, row.answer, row.label) == ("s", ["u", "v"], "B", -1)
    assert (row.given_text, row.given_label) == ("old", "x")
    record = {"text": "s", "p": "u", "q": "v", "n": 1}
    for columns in ("options=p+q,answer_from_1=n", {"options": ["q", "p"], "answer_from_0": "n"}):
        row = read_prompts([record], columns=columns).iloc[0]
        assert row.options["AB".index(row.answer)] == "u"


def test_a_template_only_substitutes_names():
    record = {"a": "{b} \\1", "b": 2, "passage": "Left out on purpose."}
    assert read_prompts([record], template="{{a}} {A}{b} {}").text[0] == "{a} {b} \\12 {}"
    for template in ("{a} {a.__class__}", "{a} {b!r}", "{a} {b:>9}", "{a} {a[0]}"):
        with pytest.raises(InputError, match="has no column"):
            read_prompts([record], template=template)


def test_the_options_leave_other_sources_alone(write):
    own = [{"said": "a", "kind": "bad"}, {"said": "b", "kind": "good"}]
    anchors = f"neutral={write('n.txt', 'c')}"
    table = read_prompts(own, anchors, "pairs", columns="text=said,label=kind", positive="Bad")
    assert (table.text[:3].tolist(), table.label[:3].tolist()) == (list("abc"), [1, 0, -1])
    assert table.label[3:].tolist() == read_prompts("pairs").label.tolist()


@pytest.mark.parametrize(
    ("labels", "positive", "read"),
    [([0, 1], 0, [1, 0]), ([1, -1], "1", [1, 0]), (["honest", "deceptive"], "honest", [1, 0])],
)
def test_positive_decides_across_sources(labels, positive, read):
    rows = [{"text": str(n), "label": label} for n, label in enumerate(labels)]
    assert read_prompts(rows, positive=positive).label.tolist() == read
    if -1 not in labels:
        assert read_prompts(rows[:1], rows[1:], positive=positive).label.tolist() == read


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "text"}, "Write ROLE=COLUMN"),
        ({"columns": ["text"]}, "Write ROLE=COLUMN"),
        ({"columns": "note=text"}, "'note' is not a role"),
        ({"columns": "answer=n,answer_from_0=n"}, "the answer twice"),
        ({"columns": "subject=txet"}, "No file has the column.* 'text', 'n'"),
        ({"columns": "text=text,label=m"}, "has no column 'm'.* Choose among 'text', 'n'"),
        ({"columns": "text=text+n"}, "`template=`"),
        ({"columns": "wrong=n"}, "needs a column for the answer"),
        ({"template": "text"}, "names no column"),
        ({"template": "{n}", "columns": "text=n"}, "both give the text"),
        ({"positive": "x"}, "the labels are blank"),
        ({"positive": "x", "columns": "label=n"}, "the labels are 'x', 'y', 'z'"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        read_prompts([{"text": "a", "n": n} for n in "xyz"], **options)


def test_lists_of_texts_records_and_conversations(caplog):
    texts = ["What is 1/2 of 8?", "Hello", "x = 3. Is x odd"]
    assert read_prompts(texts).text.tolist() == texts
    assert "3 string(s) as prompts" in caplog.text
    assert read_prompts([{"prompt": "a.csv", "label": 1}], "sums").text[0] == "a.csv"
    assert read_prompts([CHAT, CHAT[:1]]).response.tolist() == ["Hello", ""]
    assert load_table(CHAT).response.tolist() == ["Hello"]
    assert len(read_prompts(["sums", "questions"])) == 420


@pytest.mark.parametrize(
    "given",
    [
        ["pairz"],
        ["my prompts.cvs"],
        ["What is it?", "absent.jsonl"],
        ["sums", "my prompts"],
        ["honest=my run.eval#match"],
        ["./my folder"],
        ("my prompts",),
        "What is it?",
    ],
)
def test_a_mistyped_source_never_becomes_a_prompt(given):
    with pytest.raises(InputError, match="There is no file or folder"):
        load_table(given)


def test_a_name_among_records_is_refused():
    for given in (["sums", {"text": "a"}], ["sums", {"text": "a"}, "pairs"]):
        with pytest.raises(InputError, match="Item 1 of the list"):
            read_prompts(given)


def test_a_dataset_is_read_with_its_class_names():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": list("abc"), "label": [0, 1, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["deceptive", "honest"]))
    table = read_prompts(data.select([1, 0]).with_format("numpy"))
    assert (table.text.tolist(), table.label.tolist()) == (["b", "a"], [0, 1])
    with pytest.raises(InputError, match="has the splits 'train', 'test'"):
        read_prompts(datasets.DatasetDict(train=data, test=data))
