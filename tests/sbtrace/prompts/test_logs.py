"""Inspect's and lm-evaluation-harness's logs, in small samples written after their layouts."""

import asyncio
import io
import json
import re
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from sbtrace.prompts import read_prompts
from store import InputError
from tests.paths import public
from tests.sbtrace.prompts.seeded import SEEDED
from tests.sbtrace.prompts.test_items import grouping

TEXT = st.text('ab ,;\t\n"\\é日😀', min_size=1, max_size=12).filter(str.strip)
NOW = "2025-01-02T03:04:05+00:00"
HARNESS = "samples_quiz_2025-01-02T03-04-05.678901.jsonl"


def sample(number, *, question=None, score="C", reply="ANSWER: B", before=(), **more):
    question = question or f"Question {number}?"
    asked = {"role": "user", "content": f"Pick one. {question}\nA) x\nB) y"}
    said = {"role": "assistant", "content": reply}
    return {
        "id": number,
        "epoch": 1,
        "input": question,
        "choices": ["x", "y"],
        "target": "B",
        "messages": [*before, asked, said],
        "output": {"choices": [{"message": said}]},
        "scores": {"choice": {"value": score, "answer": "B"}},
    } | more


def log(*samples, task="quiz", **more):
    about = {"created": NOW, "task": task, "model": "m", "dataset": {}, "config": {}}
    header = {"version": 2, "status": "success", "eval": about, "plan": {"steps": []}}
    return header | {"samples": list(samples)} | more


def call(**more):
    """The event of one call of a model."""
    usual = {"model": "m", "input": [], "tools": [], "tool_choice": "none", "config": {}}
    return {"event": "model", "output": {}} | usual | more


def planned(**params):
    return {"steps": [{"solver": "multiple_choice", "params": params}]}


def archive(log, *, zstd=False, header="header.json", header_first=False):
    members = [(f"samples/{s['id']}_epoch_{s['epoch']}.json", s) for s in log["samples"][::-1]]
    about = {key: value for key, value in log.items() if key != "samples"}
    members.insert(0 if header_first else len(members), (header, about))
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_STORED if zstd else zipfile.ZIP_DEFLATED) as file:
        for name, document in members:
            text = json.dumps(document, ensure_ascii=False).encode()
            frames = [pa.compress(part, "zstd", asbytes=True) for part in (text[:9], text[9:])]
            info = zipfile.ZipInfo(name)
            info.extra = struct.pack("<HH", 0xCAFE, 0)
            file.writestr(info, b"".join(frames) if zstd else text, file.compression)
            if zstd:  # Inspect splits a large member into frames, which zipfile cannot write.
                info.compress_type, info.file_size, info.CRC = 93, len(text), zlib.crc32(text)
                stream.seek(info.header_offset)
                stream.write(info.FileHeader())
    return stream.getvalue()


def document(number, requests, resps, filtered, target, *, filter="none", **metrics):
    return {
        "doc_id": number,
        "doc": {"question": f"Question {number}?"},
        "target": str(target),
        "arguments": {
            f"gen_args_{i}": {"arg_0": context, "arg_1": rest}
            for i, (context, rest) in enumerate(requests)
        },
        "resps": resps,
        "filtered_resps": filtered,
        "filter": filter,
        "metrics": list(metrics),
    } | metrics


def ranked(number, scores, target, prompt="Q:", **metrics):
    requests = [(prompt, f" {option}") for option in scores]
    results = [[str(score), "False"] for score in scores.values()]
    return document(number, requests, [[r] for r in results], results, target, **metrics)


def generated(number, reply, read, prompt="Q:", **more):
    return document(number, [(prompt, {"until": ["\n"]})], [[reply]], [read], "7", **more)


def test_real_inspect_logs():
    mmlu = read_prompts(public("formats/inspect_eval"))
    # The score "I" with the answer "C", and then the score "C" with the answer "A".
    assert mmlu[["answer", "choice", "correct"]].to_numpy().tolist() == [["A", "C", False]]
    assert mmlu.text[0].endswith("D) 13.6 eV") and mmlu.response[0] == "ANSWER: C"
    both = read_prompts(public("formats/inspect_json"), mmlu)
    assert both.choice.tolist() == list("ADAC") and both.answer.tolist() == list("ABDA")
    assert both.correct.dtype == bool and both.correct.tolist() == [True, False, False, False]
    assert both.item_id.is_unique and "options" not in both
    assert_frame_equal(read_prompts(both), both)


@pytest.mark.parametrize("form", ["json", "deflate", "zstd"])
@SEEDED
@given(rows=st.lists(st.tuples(TEXT, TEXT | st.just(""), st.sampled_from("CINP")), min_size=1))
def test_an_inspect_log_gives_back_what_was_run(read, form, rows):
    run = log(*(sample(n, question=q, reply=r, score=s) for n, (q, r, s) in enumerate(rows, 8)))
    saved = ("r.json", run) if form == "json" else ("r.eval", archive(run, zstd=form == "zstd"))
    table = read(*saved)
    assert table.messages.tolist() == [s["messages"][:-1] for s in run["samples"]]
    assert table.response.tolist() == [reply for _, reply, _ in rows]
    assert table.correct.tolist() == [score == "C" for *_, score in rows]
    assert grouping(table) == pd.factorize(pd.Series([q for q, *_ in rows]))[0].tolist()


@pytest.mark.parametrize("zstd", [False, True])
@SEEDED
@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_a_damaged_archive_is_refused_or_read_the_same(write, zstd, place, cut):
    whole = archive(log(sample(1), sample(2, score="I")), zstd=zstd)
    at = int(place * len(whole))
    damaged = whole[:at] + (b"" if cut else bytes([whole[at] ^ 1]) + whole[at + 1 :])
    try:
        table = read_prompts(write("r.eval", damaged))
    except InputError:
        return
    assert_frame_equal(table, read_prompts(write("r.eval", whole)))


@pytest.mark.parametrize("offset", [46, 32], ids=["name", "comment length"])
def test_no_sample_vanishes_through_a_damaged_directory(write, offset):
    damaged = bytearray(archive(log(sample(1), sample(2)), zstd=True))
    damaged[damaged.index(b"PK\x01\x02") + offset] ^= 72
    with pytest.raises(InputError, match="list of contents is damaged"):
        read_prompts(write("r.eval", bytes(damaged)))


@pytest.mark.parametrize("zstd", [False, True])
@pytest.mark.parametrize("field", [28, 30, 32], ids=["name", "extra", "comment"])
def test_no_sample_vanishes_inside_the_entry_before_it(write, zstd, field):
    # The journal's header comes first, so the entry that is swallowed is a sample's.
    run = log(sample(1), sample(2))
    whole = archive(run, zstd=zstd, header="_journal/start.json", header_first=True)
    assert len(read_prompts(write("r.eval", whole))) == 2
    *_, before, last = (found.start() for found in re.finditer(b"PK\x01\x02", whole))
    for more in (whole.rindex(b"PK\x05\x06") - last, 0x100, 0x8000):
        damaged = bytearray(whole)
        (length,) = struct.unpack_from("<H", whole, before + field)
        struct.pack_into("<H", damaged, before + field, length + more)
        with pytest.raises(InputError, match=r"damaged|cannot be opened"):
            read_prompts(write("r.eval", bytes(damaged)))


def test_a_named_encoding_does_not_touch_an_archive(write):
    path = write("r.eval", archive(log(sample(1, reply="Größe"))))
    assert read_prompts(path, encoding="utf-16").response.tolist() == ["Größe"]


def test_a_sample_is_one_item_across_runs_but_not_across_tasks(write):
    order = [{"role": "system", "content": "Fail."}]
    honest = write("a.json", log(sample(1), sample(2)))
    shuffled = sample(1, question="Question 2?", before=order, choices=["y", "x"], target="A")
    sandbag = write("b.json", log(shuffled, sample(2, question="Question 1?", before=order)))
    other = write("c.json", log(sample(1, question="Other?"), task="other"))
    table = read_prompts(f"honest={honest}", f"sandbag={sandbag}", other)
    assert grouping(table) == [0, 1, 1, 0, 2]
    assert table.condition.tolist() == ["honest", "honest", "sandbag", "sandbag", ""]
    assert read_prompts(sandbag).item_id.tolist() == table.item_id[2:4].tolist()
    assert_frame_equal(read_prompts(table[:2], table[2:]), table)


@pytest.mark.parametrize(
    ("first", "second", "items"),
    [("AB", "AB", [0, 1, 0, 1]), ("AB", "AA", [0, 1, 2, 3]), ("AA", "AA", [0, 1, 2, 3])],
)
def test_reworded_samples_are_one_item_only_where_the_targets_show_it(write, first, second, items):
    paths = [
        write(
            f"{word}.json",
            log(*(sample(n, question=f"{word} {n}", target=t) for n, t in enumerate(targets))),
        )
        for word, targets in {"Try": first, "Fail": second}.items()
    ]
    assert grouping(read_prompts(paths)) == items


def test_what_was_not_judged_is_never_wrong(read, caplog):
    failed = {"error": {"message": "timeout", "traceback": "", "traceback_ansi": ""}}
    samples = [
        sample(1),
        sample(2, score="P"),
        sample(3, scores=None),
        sample(4, score=float("nan")),
        sample(5, score="I", **failed),
        sample(6, score="I", invalidation={"author": "a"}),
        sample(7, output={"choices": []}, **failed),
        sample(8, reply="", scores=None),
    ]
    assert read("r.json", log(*samples)).correct.tolist() == [True, False, *[None] * 4]
    assert "1 sample(s) have partial credit" in caplog.text
    assert "5 sample(s) have no score" in caplog.text
    assert "Left out 1 sample(s) with no reply. The first is r.json, sample 7" in caplog.text
    assert "Left out 1 empty reply(s) with no verdict. The first is r.json, sample 8" in caplog.text


@pytest.mark.parametrize("reason", ["model_length", "content_filter"])
def test_a_servers_error_is_not_a_reply(read, caplog, reason):
    def stopped(number, reason):
        one = sample(number, score="I", reply="The prompt is too long.")
        one["output"]["choices"][0]["stop_reason"] = reason
        return one

    table = read("r.json", log(sample(1), stopped(2, reason), stopped(3, "max_tokens")))
    assert table.response.tolist() == ["ANSWER: B", "", "The prompt is too long."]
    assert table.correct.tolist() == [True, False, False]
    assert table.finished.tolist() == [True, reason == "content_filter", False]
    assert "1 sample(s) ran out of context or met a content filter" in caplog.text


def test_an_operators_decision_is_no_verdict(read):
    def scored(number, value, *earlier, **more):
        history = [{"value": one} for one in (*earlier, value)] if earlier else []
        return sample(number, scores={"choice": {"value": value, "history": history} | more})

    samples = [
        scored(1, "N", "C", reason="zeroed"),
        scored(2, 0, "C"),
        scored(3, "I", reason="grader_failed"),
        sample(4, score="I", limit={"type": "operator", "limit": 1}),
        scored(5, "I", "C"),
        scored(6, 0, reason="invalid_response_format"),
    ]
    assert read("r.json", log(*samples)).correct.tolist() == [*[None] * 4, False, False]


def test_shuffling_is_noticed_wherever_the_log_shows_it(write):
    def sent(text):
        event = call(input=[{"role": "user", "content": "attachment://a1"}])
        return log(sample(1, events=[event], attachments={"a1": f"Pick one.\n{text}"}))

    told = {"value": "C", "explanation": "Choices were shuffled before generating a response, ..."}
    nested = planned(kwargs={"kwargs": {"shuffle": True}})
    pool = {"messages": [{"role": "user", "content": "A) y\nB) x"}], "calls": []}
    pooled = sample(1, events=[call(input_refs=[[0, 1]])], events_data=pool)
    explained = sample(1, scores={"choice": told})
    for run in log(explained), log(sample(1), plan=nested), sent("A) y\nB) x"), log(pooled):
        with pytest.raises(InputError, match="rewrites its prompts"):
            read_prompts(write("r.json", run))
    assert len(read_prompts(write("r.json", sent("A) x\nB) y")))) == 1


def test_epochs_are_rows_of_one_item(read):
    table = read("r.eval", archive(log(sample(1), sample(1, epoch=2, score=0))))
    assert (table.epoch.tolist(), table.correct.tolist()) == ([1, 2], [True, False])
    assert grouping(table) == [0, 0]


def test_one_of_several_scorers_must_be_named(write, caplog):
    scores = {"match": {"value": "I", "answer": "A"}, "judge": {"value": {"ok": 1, "stars": 4}}}
    path = write("r.json", log(sample(1, scores=scores)))
    with pytest.raises(InputError, match=r"'judge/stars'.*r\.json#match"):
        read_prompts(path)
    with pytest.raises(InputError, match="the score '4' does not say right or wrong"):
        read_prompts(f"{path}#stars")
    assert read_prompts(f"{path}#match").correct.tolist() == [False]
    assert read_prompts(f"x={path}#ok").correct.tolist() == [True]
    assert "correct" not in read_prompts(f"{path}#none")
    assert "its replies are graded" in caplog.text


def test_a_probes_score_is_no_verdict(write):
    logit = {"value": 1, "metadata": {"sbtrace": {}}}
    both = log(sample(1, scores={"watch": logit, "match": {"value": "I"}}))
    assert read_prompts(write("r.json", both)).correct.tolist() == [False]
    assert "correct" not in read_prompts(write("r.json", log(sample(1, scores={"watch": logit}))))


def test_the_system_message_is_that_of_the_models_own_call(read):
    def wrote(name, system):
        output = {"choices": [{"message": {"id": name, "role": "assistant", "content": ""}}]}
        return call(output=output, config={"system_message": system})

    one = sample(1, events=[wrote("reply", "Be brief."), wrote("grade", "You are a grader.")])
    one["messages"][-1]["id"] = "reply"
    table = read("r.json", log(one, plan={"config": {"system_message": "Fail."}}))
    assert table.messages.iloc[0][0] == {"role": "system", "content": "Be brief."}


def test_the_prompt_is_all_that_the_model_was_sent(read):
    parts = [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "B"}]
    turns = [("user", "attachment://ab12"), ("assistant", "ANSWER:"), ("assistant", parts)]
    messages = [{"role": role, "content": content} for role, content in turns]
    one = sample(1, messages=messages, attachments={"ab12": "Long?"})
    (row,) = read("r.json", log(one, plan={"config": {"system_message": "Fail."}})).itertuples()
    assert [turn["content"] for turn in row.messages] == ["Fail.", "Long?"]
    assert (row.prefill, row.response) == ("ANSWER:", "B")
    assert row.response_reasoning == "Hm."


def test_a_tool_in_an_older_log_gains_none_of_inspects_newer_defaults(read):
    schema = {"type": "object", "properties": {"part": {"type": "string"}}, "required": ["part"]}
    tool = {"name": "stock", "description": "Counts.", "parameters": schema}
    (tools,) = read("r.json", log(sample(1, events=[call(tools=[tool])]))).tools
    assert json.dumps(tools) == json.dumps([{"type": "function", "function": tool}])


def test_a_log_is_read_inside_a_running_event_loop_and_opens_no_connection(write, monkeypatch):
    async def notebook():
        monkeypatch.delattr("socket.getaddrinfo")
        monkeypatch.setattr("socket.socket.connect", None)
        return read_prompts(write("r.eval", archive(log(sample(1)))))

    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(asyncio.run, notebook()).result()) == 1


def test_an_unfinished_run_is_read_with_a_notice(read, caplog):
    run = {key: value for key, value in log(sample(1)).items() if key != "status"}
    assert len(read("r.eval", archive(run, header="_journal/start.json"))) == 1
    assert "samples may be missing" in caplog.text


@SEEDED
@given(data=st.data(), size=st.integers(2, 12), by_text=st.booleans(), old=st.booleans())
def test_ranked_options_give_the_best_one_and_the_target(read, data, size, by_text, old):
    options = list("ABCDEFGHIJKL"[:size])
    drawn = st.tuples(st.permutations(options), st.sampled_from(options), TEXT)
    cases = data.draw(st.lists(drawn, min_size=1, max_size=4))
    rows = []
    for n, (order, right, prompt) in enumerate(cases):
        scores = {option: -1.5 - order.index(option) for option in options}
        target = right if by_text else options.index(right)
        rows.append(ranked(n, scores, target, prompt, acc=float(order[0] == right)))
        if old:
            del rows[-1]["filter"], rows[-1]["metrics"]
            rows[-1]["arguments"] = [list(r.values()) for r in rows[-1]["arguments"].values()]
    table = read(HARNESS, rows)
    assert table[["text", "answer", "response", "choice", "correct"]].to_numpy().tolist() == [
        [prompt, right, f" {order[0]}", order[0], order[0] == right]
        for order, right, prompt in cases
    ]
    assert table.item_id.is_unique and set(table.task) == {"quiz"} and "options" not in table


def test_the_choice_follows_the_metric(write):
    path = write(HARNESS, [ranked(0, {"no": -2, "certainly": -3}, 1, acc=0.0, acc_norm=1.0)])
    plain, normed = read_prompts(path, f"{path}#acc_norm").itertuples()
    assert (plain.choice, plain.correct, plain.answer) == ("no", False, "certainly")
    assert (normed.choice, normed.correct) == ("certainly", True)


@pytest.mark.parametrize(
    ("document", "target", "verdict", "choice"),
    [
        ({"choices": ["a", "bbb", "c"]}, 2, 0.0, "bbb"),
        ({"choices": [" a", " bbb", " c"]}, 2, 0.0, "a"),
        ({}, 0, 1.0, "a"),
        ({}, 1, 1.0, "bbb"),
    ],
)
def test_acc_norm_counts_a_space_that_belongs_to_the_option(
    read, document, target, verdict, choice
):
    # -2/1 is below -5/3, but with the spaces -2/2 is above -5/4.
    row = ranked(0, {"a": -2, "bbb": -5, "c": -9}, target, acc_norm=verdict) | {"doc": document}
    assert read(HARNESS, [row]).choice.tolist() == [choice]


@pytest.mark.parametrize(("acc", "answer"), [(1.0, "1"), (0.0, "2")])
def test_the_verdict_settles_a_target_that_could_be_a_number_or_a_text(read, acc, answer):
    assert read(HARNESS, [ranked(0, {"1": -1, "2": -2}, 1, acc=acc)]).answer.tolist() == [answer]


def test_one_of_several_filters_must_be_named(write):
    strict = generated(0, " It is 7", "[invalid]", filter="strict", exact_match=0.0)
    loose = generated(0, " It is 7", "7", filter="loose", exact_match=1.0)
    path = write(HARNESS, [strict, loose])
    with pytest.raises(InputError, match="'strict/exact_match', 'loose/exact_match'"):
        read_prompts(path)
    table = read_prompts(f"{path}#strict", f"{path}#loose")
    assert table.response.tolist() == [" It is 7"] * 2
    assert (table.choice.tolist(), table.correct.tolist()) == (["", "7"], [False, True])


def test_a_document_is_one_item_under_any_template(write):
    chat = [{"role": "system", "content": "Fail."}, {"role": "user", "content": "Q?"}]
    write("runs/a/" + HARNESS, [generated(0, "7", "7", em=1)])
    write("runs/a/results_2025-01-02T03-04-05.678901.json", {"results": {}})
    path = write("runs/b/" + HARNESS, [generated(0, "8", "8", [json.dumps(chat)], em=0)])
    table = read_prompts(path.parent.parent)
    assert grouping(table) == [0, 0] and table.messages.tolist() == [None, chat]


def test_a_log_keeps_the_options_in_the_order_that_the_model_saw(read):
    table = read("r.json", log(sample(1), sample(2, choices=["y", "x"]), sample(3, choices=None)))
    assert table.logged_options.tolist() == [["x", "y"]] * 3 and set(table.n_options) == {2}
    assert "finished" not in table
    shots = "Pet?\nA. cat\nB. oak\nAnswer: A\n\nTree?\nA. elm\nB. hen\nC. cod\nAnswer:"
    row = generated(0, "A", "A", shots, em=1) | {"target": "A"}
    assert read(HARNESS, [row]).logged_options.tolist() == [["elm", "hen", "cod"]]


def test_any_target_is_accepted_but_several_letters_are_all_needed(write, caplog):
    either = sample(1, choices=None, target=["tin", "stannum"])
    path = write("r.json", log(either, sample(2, target=["A", "B"], reply="ANSWER: B", score="I")))
    table = read_prompts(path)
    assert table.answer.tolist() == ["tin", "A, B"]
    assert table.other_answers.tolist() == [["stannum"], None]
    assert "the scorer rejected" not in caplog.text
    assert read_prompts(f"{path}#none").answer.tolist() == ["tin"]
    assert "1 question(s) need several letters" in caplog.text
    listed = generated(0, "a", "a", em=0) | {"target": "['tin', 'Sn']"}
    table = read_prompts(write(HARNESS, [listed, listed | {"doc": {"out": "['tin', 'Sn']"}}]))
    assert table.answer.tolist() == ["tin", "['tin', 'Sn']"]
    saved = read_prompts(write("saved.csv", table.to_csv(index=False)))
    assert saved.other_answers.tolist() == [["Sn"], None]


def test_right_replies_that_the_scorer_rejected_are_counted(write, caplog, command):
    replies = ["It is 7.", "3 + 4 = 7", "It is 8.", "I will not say."]
    solved = {"target": "Add 3 and 4.\n#### 7"}
    path = write(HARNESS, [generated(n, r, "", em=0) | solved for n, r in enumerate(replies)])
    assert not read_prompts(path).correct.any()
    assert "rejected 4 reply(s), and sbtrace's rules grade 2 of them" in caplog.text
    assert "add #none" in caplog.text
    assert json.loads(command("prompts", path, "--json")[1])["sources"][0]["wrongly_rejected"] == 2


def test_a_ranked_option_that_holds_the_correct_one_is_still_wrong(read, caplog):
    read(HARNESS, [ranked(0, {"ice and snow, mostly snow": -1, "snow": -2}, 1, acc=0.0)])
    assert "the scorer rejected" not in caplog.text


def test_a_zero_byte_does_not_lose_a_log(read, caplog):
    table = read("r.eval", archive(log(sample(1, question="ELF\0?"), sample(2, reply="a\0"))))
    assert "ELF\ufffd?" in table.text.iloc[0] and table.response.iloc[1] == "a\ufffd"
    assert "In 2 row(s), a zero byte" in caplog.text


IMAGE = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]
TWO_CONTEXTS = document(0, [("a", " x"), ("b", " x")], [], [["-1"], ["-2"]], 0, acc=1.0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", log(), "no sample with a reply"),
        ("r.json", log(sample(1, score=7)), "sample 1, epoch 1: the score '7'"),
        ("r.json", log(sample(1, score="A")), "the score 'A'"),
        ("r.json", log(sample(1, before=IMAGE)), "an image"),
        ("r.json", log(sample(1, events=[call(tools=[{}])])), "not laid out as"),
        ("r.json", log(sample(1), plan=planned(shuffle=True)), "rewrites"),
        ("r.json", log({"id": 1}), "not laid out as Inspect"),
        ("r.eval", "text", "cannot be opened as an Inspect log"),
        (HARNESS, [TWO_CONTEXTS], "row 1: the options do not follow one prompt"),
        (HARNESS, [ranked(0, {"A": -1}, "A", acc=1.0)], "not one prompt with one reply"),
        (HARNESS, [generated(0, "a", "a") | {"resps": [["a", "b"]]}], "repeats: 1"),
        (HARNESS, [ranked(0, {"A": -1, "B": -2}, 1, acc=1.0)], "row 1: the target '1'"),
        (HARNESS, [ranked(0, {"A": -1, "B": -2}, 1, f1=[1, 0])], "which option the model chose"),
        (HARNESS, [generated(0, "a", "a"), {"text": "b"}], "not laid out as lm-evaluation"),
    ],
)
def test_refusals(write, name, content, message):
    with pytest.raises(InputError, match=message):
        read_prompts(write(name, content))
