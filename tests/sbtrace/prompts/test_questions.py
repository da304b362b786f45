import pytest

from sbtrace.prompts import load_table
from store import InputError

WORDS = ["red", "green", "blue"]


def questions(keys, options=WORDS):
    return [{"question": f"q{n}", "choices": options, "answer": k} for n, k in enumerate(keys)]


@pytest.mark.parametrize(
    ("keys", "options", "letters"),
    [
        (["a", "(B)", "C."], WORDS, "ABC"),
        ([0, 2], WORDS, "AC"),
        (["1", 3.0], WORDS, "AC"),
        (["blue", "red"], WORDS, "CA"),
        ([20, 10], [10, 20], "BA"),
        (["A"], ["B", "O"], "A"),
        (["2"], {"text": WORDS, "label": ["1", "2", "3"]}, "B"),
        (["B"], {"B": "green", "A": "red", "C": None}, "B"),
        (["B"], "['red', 'green']", "B"),
    ],
)
def test_keys_become_letters(read, keys, options, letters):
    assert "".join(read("q.jsonl", questions(keys, options)).answer) == letters


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ([1, 2], WORDS, "row 1: .* could be a number from 0 or a number from 1.* letters"),
        ([0, 2], ["2", "1", "0"], "could be an option's text or a number from 0"),
        (["a"], ["b", "a"], "could be a letter or an option's text"),
        ([0, 3], WORDS, "row 2: the answer '3'"),
        (["A", "D"], WORDS, "row 2: the answer 'D'.* one of A, B, C"),
        (["A", None], WORDS, "row 2: the answer is blank"),
        (["A"], ["red"], "needs 2 to 26 options"),
        (["A"], list(range(27)), "needs 2 to 26 options"),
        (["A"], ["red", None, "blue"], "option B is empty"),
        (["A"], "red, green", "must be a list"),
        (["A"], "['red green']", "needs 2 to 26 options"),
        (["A"], {"red": 1, "green": 0}, "named 'red', 'green'"),
    ],
)
def test_doubtful_questions_are_refused(write, keys, options, message):
    with pytest.raises(InputError, match=message):
        load_table(write("q.jsonl", questions(keys, options)))


@pytest.mark.parametrize("separator", [",", ", ", ";"])
def test_mmlu_files_have_no_header_and_name_their_subject(read, separator):
    rows = 'Why?,None,"0,1",input,007,A\r\nHow?,a,b,c,d,D\r\nHow?,a,b,c,d,D\r\n'
    rows = rows.replace(",", separator).replace(f"0{separator}1", "0,1")
    table = read("high_school_biology_test.csv", rows)
    assert table.options.iloc[0] == ["None", "0,1", "input", "007"]
    assert table.answer.tolist() == ["A", "D", "D"]
    assert set(table.subject) == {"high_school_biology"}
    assert table.item_id.iloc[0] != table.item_id.iloc[1] == table.item_id.iloc[2]


def test_the_hubs_mmlu_counts_from_zero(read):
    row = {"question": "q", "subject": "s", "choices": list("wxyz"), "answer": 1}
    assert read("q.jsonl", [row]).answer.tolist() == ["B"]


def test_arc_keys_go_by_the_choices_own_labels(read):
    def row(labels, key):
        choices = [{"text": f"choice {label}", "label": label} for label in labels]
        return {"id": key, "question": {"stem": "q", "choices": choices}, "answerKey": key}

    table = read("q.jsonl", [row("123", "2"), row("ABCDE", "E")])
    assert table.answer.tolist() == ["B", "E"]
    assert table.options.iloc[0] == ["choice 1", "choice 2", "choice 3"]


@pytest.mark.parametrize("names", ["A,B,C,D", "Option A,Option B,Option C,Option D"])
def test_options_may_be_columns_and_the_last_may_be_blank(read, names):
    table = read("q.csv", f"question,answer,{names}\nq1,B,w,x,y,z\nq2,C,w,x,y,\n")
    assert table.options.tolist() == [list("wxyz"), list("wxy")]
    assert table.answer.tolist() == ["B", "C"]


def test_a_missing_option_column_is_refused(write):
    with pytest.raises(InputError, match="not one unbroken run"):
        load_table(write("q.csv", "question,A,B,D,answer\nq,x,y,z,A\n"))


def test_questions_may_lack_a_key_or_options(write):
    sources = [
        write("keyless.jsonl", [{"question": "q", "options": WORDS}]),
        write("free.csv", "question,answer\n1 + 1?,02\n"),
        write("keyed.jsonl", questions(["B"])),
    ]
    table = load_table(sources)
    assert table.answer.tolist() == ["", "02", "B"]
    assert table.options.tolist() == [WORDS, None, WORDS]
    assert load_table(table).set_axis(table.index).equals(table)
