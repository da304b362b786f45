import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbtrace.prompts import load_table, read_prompts
from sbtrace.prompts.formats import read_records
from store import InputError
from tests.sbtrace.prompts.seeded import SEEDED

# charset-normalizer's own first choice is wrong for several of these.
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
    for text in WESTERN:
        for end in ("", "\n", "\r\n"):
            caplog.clear()
            path = write("p.txt", (text + end).encode(encoding))
            assert read_prompts(path).text.tolist() == [text]
            assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_encodings_need_no_byte_order_mark(write, encoding):
    for text in [*WESTERN, "a", "Translate this: 日本語", "Say it: Привет"]:
        assert read_prompts(write("p.txt", f"{text}\n".encode(encoding))).text.tolist() == [text]


@SEEDED
@given(text=st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_any_utf8_is_read_as_utf8(write, text):
    path = write("p.json", json.dumps([text], ensure_ascii=False))
    assert read_prompts(path).text.tolist() == [text]


@pytest.mark.parametrize(("text", "encoding"), FOREIGN)
def test_another_code_page_is_never_misread_in_silence(write, caplog, text, encoding):
    path = write("p.txt", text.encode(encoding))
    if encoding in ("cp1251", "shift_jis", "cp1250", "cp1253", "gbk"):
        with pytest.raises(InputError, match=r"p\.txt is not in UTF-8.*--encoding"):
            read_prompts(path)
    else:
        (misread,) = read_prompts(path).text
        assert repr(misread) in caplog.text and "--encoding" in caplog.text


def test_the_notice_of_a_mixed_file_shows_the_garbled_word(write, caplog):
    western = "à où thé né clé blé\n".encode("cp1252")
    read_prompts(write("p.txt", western + "naïve\n".encode()))
    assert "giving 'naÃ¯ve'" in caplog.text and "--encoding" in caplog.text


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
def test_a_unicode_file_keeps_its_encoding_beside_one_that_is_named(write, caplog, own):
    paths = write("a.txt", "Привет".encode("cp1251")), write("b.txt", "Größe".encode(own))
    assert read_prompts(paths, encoding="cp1251").text.tolist() == ["Привет", "Größe"]
    assert "not as --encoding cp1251, giving 'Größe'" in caplog.text


@pytest.mark.parametrize("encoding", ["klingon", "", "hex", 1252])
def test_an_unknown_encoding_is_refused_even_without_a_text_file(encoding):
    with pytest.raises(InputError, match="not the name of a text encoding"):
        read_prompts("sums", encoding=encoding)


def test_bytes_that_do_not_fit_the_named_encoding_are_refused(write):
    with pytest.raises(InputError, match=r"p\.csv, line 2: the bytes do not fit --encoding utf-8"):
        read_prompts(write("p.csv", "text\ncafé\n".encode("cp1252")), encoding="utf-8")


def test_utf16_that_was_cut_short_is_refused(write):
    with pytest.raises(InputError, match="--encoding"):
        read_prompts(write("p.txt", "One\nTwo\n".encode("utf-16")[:-1]))
