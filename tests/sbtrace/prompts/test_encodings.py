import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbtrace.prompts import load_table, read_prompts
from store import InputError
from store.readers import read_records
from tests.sbtrace.prompts.seeded import SEEDED

# A guess from the bytes would be wrong for several of these.
WESTERN = [
    "é",
    "café",
    "£5",
    "5 €",
    "½ cup",
    "“Hi” – ok…",
    "¿Qué año?",
    "“é…” «à»",
    "# coding: cp1251 é",
]
FOREIGN = [
    ("Привет", "cp1251"),
    ("日本語です", "shift_jis"),
    ("はい、そうです。", "shift_jis"),
    ("zażółć", "cp1250"),
    ("Καλημέρα", "cp1253"),
    ("你好世界", "gbk"),
    ("café", "mac_roman"),
    ("школа", "utf-16-le"),
    ("日本語", "iso2022_jp"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_very_short_files_are_read_as_written(write, caplog, encoding):
    named = "cp1252" if encoding == "cp1252" else None
    for text in WESTERN:
        for end in ("", "\n", "\r\n"):
            path = write("p.txt", (text + end).encode(encoding))
            assert read_prompts(path, encoding=named).text.tolist() == [text]
    assert not caplog.text


def test_windows_1252_must_be_named(write):
    for text in WESTERN:
        with pytest.raises(InputError, match=r'p\.txt, line 1: .* not UTF-8.*`encoding="cp1252"`'):
            read_prompts(write("p.txt", text.encode("cp1252")))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_encodings_need_no_byte_order_mark_after_a_plain_start(write, encoding):
    for text in [*WESTERN, "a", "Translate this: 日本語", "Say it: Привет"]:
        path = write("p.txt", f"{text}\n".encode(encoding))
        assert read_prompts(path, encoding=encoding).text.tolist() == [text]
        if text[0].isascii():
            assert read_prompts(path).text.tolist() == [text]


@SEEDED
@given(text=st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_any_utf8_is_read_as_utf8(write, text):
    path = write("p.json", json.dumps([text], ensure_ascii=False))
    assert read_prompts(path).text.tolist() == [text]


@pytest.mark.parametrize(("text", "encoding"), FOREIGN)
def test_another_code_page_is_never_misread_in_silence(write, caplog, text, encoding):
    path = write("p.txt", text.encode(encoding))
    if encoding in ("utf-16-le", "iso2022_jp"):  # These bytes are valid UTF-8 too.
        (misread,) = read_prompts(path).text
        assert repr(misread) in caplog.text and "`encoding=`" in caplog.text
    else:
        with pytest.raises(InputError, match=r"p\.txt, line 1: .* not UTF-8.*`encoding=`"):
            read_prompts(path)


def test_utf16_in_the_other_byte_order_is_not_misread_in_silence(write, caplog):
    read_prompts(write("p.txt", "一二\n三\n".encode("utf-16-le")))
    assert "`encoding=`" in caplog.text


def test_a_mixed_file_is_refused_at_its_first_such_line(write):
    with pytest.raises(InputError, match=r"line 2: .*`encoding=`"):
        read_prompts(write("p.txt", "naïve\n".encode() + "à où thé\n".encode("cp1252")))


@pytest.mark.parametrize(("text", "encoding"), FOREIGN)
def test_a_named_encoding_reaches_every_text_format(write, text, encoding):
    record = json.dumps({"text": text}, ensure_ascii=False)
    contents = {"csv": f"text\n{text}\n", "txt": text, "json": f"[{record}]", "jsonl": record}
    for suffix, content in (contents | {"tsv": contents["csv"]}).items():
        path = write(f"all/p.{suffix}", content.encode(encoding))
        if suffix != "txt":
            assert read_records(path, ["text"], encoding)[0].fields == {"text": text}
    assert load_table(path.parent, encoding=encoding).text.tolist() == [text] * 5


@pytest.mark.parametrize("own", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_named_encoding_never_garbles_a_unicode_file_beside_it(write, own):
    paths = write("a.txt", "Привет".encode("cp1251")), write("b.txt", "Größe".encode(own))
    with pytest.raises(InputError, match=r"b\.txt.*`encoding=`"):
        read_prompts(paths, encoding="cp1251")


@pytest.mark.parametrize("own", ["utf-8", "utf-8-sig"])
def test_utf8_may_be_named(write, own):
    path = write("p.txt", "Größe".encode(own))
    assert read_prompts(path, encoding="utf8").text.tolist() == ["Größe"]


@pytest.mark.parametrize("encoding", ["klingon", "", "hex", 1252])
def test_an_unknown_encoding_is_refused_even_without_a_text_file(encoding):
    with pytest.raises(InputError, match="not the name of a text encoding"):
        read_prompts("sums", encoding=encoding)


def test_bytes_that_do_not_fit_the_named_encoding_are_refused(write):
    with pytest.raises(InputError, match=r"p\.csv, line 2: the bytes are not utf-8.*`encoding=`"):
        read_prompts(write("p.csv", "text\ncafé\n".encode("cp1252")), encoding="utf-8")


def test_utf16_that_was_cut_short_is_refused(write):
    with pytest.raises(InputError, match="`encoding=`"):
        read_prompts(write("p.txt", "One\nTwo\n".encode("utf-16")[:-1]))
