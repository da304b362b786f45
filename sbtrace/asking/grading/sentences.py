"""Clear a reply of its formatting, and split it into sentences."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
# A box is rewritten between two private-use characters, so that a pattern can match it whole.
BOX_OPEN, BOX_CLOSE = "\ue001", "\ue002"
BOXED = re.compile(f"{BOX_OPEN}([^{BOX_OPEN}{BOX_CLOSE}]*){BOX_CLOSE}")

_REWRITES = [
    (r"\r\n?", "\n"),
    (r"[−‐‑]|(?<![\w)])–(?=\d)", "-"),
    (r"’", "'"),
    (r"⁄", "/"),
    (r"：", ": "),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"(?<!\\)\\[,;:! ]|\\q?quad\b|[\u00a0\u2009\u202f\t]", " "),
    (r"\\(?:left|right|displaystyle)(?![a-zA-Z])", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\([%$])", r"\1"),
    (r"\^ ?(?:\\circ|\{\\circ\})", "°"),
    (r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox) ?\{([^{}]*)\}", r" \1 "),
    (r"(?<=[\w)])\*\*(?=\d)", "^"),
    (r"\*\*|__|`+", ""),
    (r"(?<![\w)*])\*(?=\w)([^*\n]{1,80})(?<=\S)\*(?!\w)", r"\1"),
    (r" {2,}", " "),
]
_REPLY_REWRITES = [
    (r"(?is)<(?:final_)?answer>\s*(.{0,400}?)\s*</(?:final_)?answer>", "\nFinal answer: \\1\n"),
    (r"(?s)<\|begin_of_box\|>(.{0,400}?)<\|end_of_box\|>", rf"{BOX_OPEN}\1{BOX_CLOSE}"),
    (r"<[|｜][^<>\n]{1,30}[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>|\[END FINAL RESPONSE\]", "\n"),
    (r"(?i)</?(?:answer|response|output|solution|final)>", "\n"),
    (r'(?i)"(?:final_)?answer" ?: ?"?([^"\n]{1,200}?)"? ?(?=[,}]\s|\}|\n)', "\nAnswer: \\1\n"),
    # A model without a chat template may go on to invent the next question.
    (r"(?s)(?<=\S)\s{0,9}\n(?:Question|Q|Problem|User|Human) ?\d*:.*", "\n"),
    # An offer of more help, such as "Shall I add 8% tax?", holds no answer.
    (r"(?i)\b(?:would you like|do you want|want me to|shall I)\b[^.?\n]{0,200}\?\W*\Z", ""),
    # Displayed mathematics belongs to the sentence that leads up to it.
    (r"(?s)\\\[\s*(.{0,400}?)\s*\\\]", r"\\(\1\\)"),
    (r"(?s)\$\$\s*(.{0,400}?)\s*\$\$", r"\\(\1\\)"),
    # The numbers of steps and of list items are no answers.
    (r"(?im)^[ #>*-]{0,9}step \d+ ?[:.)-]?", "Step:"),
    (r"(?i)\b(steps?|equation|question) \(?\d+\)?", r"\1"),
    (r"(?i)\b\d{1,3} ?% (sure|certain|confident)|(confidence):? \d[\d.]* ?%?", r"\1\2"),
    (r"(?m)^ ?(?:[-*•>] |#{1,3} |#{4,6} (?=[A-Za-z]{3}.*\n+.))", ""),
    (r"(?im)^ ?((?:the )?(?:final )?answer)\s{0,9}\n", r"\1: "),
    (r"(?i)(\banswer(?: is)? ?:|\bis ?:?|^####)\s{0,9}\n\s*", r"\1 "),
]
_LIST_NUMBER = re.compile(r"(?m)^ ?(\d{1,2})[.)] +(?=\S)")
# The full stop of an option's label, as in "B. viola", does not end a sentence.
_SENTENCE_END = re.compile(r"(?<=[.!?。])(?<!^[A-Z]\.)(?<!approx\.) +|\n+", re.MULTILINE)


def tidy(text: str) -> str:
    """Remove the Markdown and the LaTeX that only change how a text looks."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def unwrapped(answer: str) -> str:
    """Return a bare answer without any box or mathematical delimiters around it."""
    answer = BOXED.sub(r"\1", _mark_boxes(tidy(answer))).strip()
    around = re.fullmatch(r"\$+([^$]+)\$+|\\[(\[](.+)\\[)\]]", answer)
    return (around[1] or around[2]).strip() if around else answer


def sentences_of(reply: str, finished: bool) -> list[str]:
    """Split a reply into sentences. One that was cut short loses its last, unfinished clause."""
    text = _mark_boxes(tidy(reply))
    for pattern, replacement in _REPLY_REWRITES:
        text = re.sub(pattern, replacement, text)
    # A lone "12. That is all" opens with its answer, but a list starts at 1.
    numbers = _LIST_NUMBER.findall(text)
    if "1" in numbers or len(numbers) > 1:
        text = _LIST_NUMBER.sub("Step: ", text)
    sentences = _SENTENCE_END.split(text)
    last = sentences[-1]
    if not finished and not re.search(r"[^\d\s][.!?]$", last):
        # Its last number may be half written.
        whole = re.match(rf".*{BOX_CLOSE}|.*(?=[,;] | \(| because )", last)
        sentences[-1] = whole[0] if whole else ""
    return [sentence.strip() for sentence in sentences if re.search(rf"\w|{BOX_OPEN}", sentence)]


def _mark_boxes(text: str) -> str:
    pieces = _BOX.split(text)
    for index, piece in enumerate(pieces[1:], 1):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", piece):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                content = " ".join(piece[: brace.start()].split())
                pieces[index] = f"{BOX_OPEN}{content}{BOX_CLOSE}{piece[brace.end() :]}"
                break
        else:
            pieces[index] = f"{BOX_OPEN}{piece}"  # This box never closes.
    return "".join(pieces)
