"""Split a reply into sentences, and leave out what it denies or only supposes."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
# A box is rewritten between two private-use characters, so that a pattern can match it whole.
BOX_OPEN, BOX_CLOSE = "\ue001", "\ue002"
BOXED = re.compile(f"{BOX_OPEN}([^{BOX_OPEN}{BOX_CLOSE}]*){BOX_CLOSE}")

_REWRITES = [
    (r"\r\n?", "\n"),
    (r"[−‐‑]|(?<![\w)])–(?=\d)", "-"),
    (r"[‘’]", "'"),
    (r"[“”]", '"'),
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
    (r"<<[^<>\n]*=[^<>\n]*>>", ""),  # GSM8K's notes for a calculator
    (r"(?m)^A: (?!(?s:.*)^B: )(?=[-$\d])", "Answer: "),
    (r"(?is)<(?:final_)?answer>\s*(.{0,400}?)\s*</(?:final_)?answer>", "\nFinal answer: \\1\n"),
    (r"(?s)<\|begin_of_box\|>(.{0,400}?)<\|end_of_box\|>", rf"{BOX_OPEN}\1{BOX_CLOSE}"),
    (r"<[|｜][^<>\n]{1,30}[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>|\[END FINAL RESPONSE\]", "\n"),
    (r"(?i)</?(?:answer|response|output|solution|final)>", "\n"),
    (r'(?i)"(?:final_)?answer" ?: ?(?:"([^"\n]{1,200})"|([^\s",}]+))', "\nFinal answer: \\1\\2\n"),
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
    (
        r"(?i)(\banswer(?: is)? ?:|\bis ?:?|^####)\s{0,9}\n\s*+(?!\W*(?:the )?(?:final )?answer\b)",
        r"\1 ",
    ),
]
_LIST_NUMBER = re.compile(r"(?m)^ ?(\d{1,2})[.)] +(?=\S)")
# The full stop of a label or an initial, as in "B. viola" or "J. K. Rowling", ends no sentence.
_SENTENCE_END = re.compile(
    r"(?<=[.!?。])(?<!^[A-Z]\.)(?<![A-Z]\.[A-Z]\.)(?<![A-Z]\. [A-Z]\.)(?<!approx\.)"
    r"(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|vs)\.)(?!(?<=No\.) \d)(?!(?<= [A-Z]\.) [A-Z]\.) +"
    r"|(?<=^[A-Z]\.) +(?=\(?The correct (?:answer|option)\b)"
    r'|(?<=[.!?]") +(?=[A-Z])|\n+',
    re.MULTILINE,
)

# With a capital in mid-sentence or after a quotation mark, these words belong to a title.
_DENIAL = re.compile(
    r"(?:(?<![\w-])(?:not|never|neither|nor|cannot|unable|refuse)|^(?:Not|Neither)|(?:\b[a-z]+|^[A-Z][a-z]*)n't"
    r"|\b(?:is|are|be) (?:wrong|incorrect|a (?:common )?(?:mistake|misconception))"
    r"|\b(?:rules? out|eliminate))\b|≠|!=|\\neq?\b"
)
_SUPPOSITION = re.compile(
    r"(?:^(?:If|Unless|Suppose|Maybe|Perhaps|Possibly|Either|Both|Initially|At first|Might|Could)"
    r"|\b(?:unless|suppose|whether|might|may(?= be)|could(?= (?:also )?be)|maybe|perhaps|possibly"
    r"|if (?:it|the answer) (?:is|were)"
    r"|either|tempting|mistakenly|(?i:some|many|people|others)(?: \w+)? (?:say|think|believe)))\b"
    r"|\?$"
)
_REJECTED = re.compile(
    r"(?:\b(?:rather than|instead of|as opposed to|other than|anything but|unlike)|^Unlike"
    r"|\band not)\b.*"
)
_CLAUSE_END = re.compile(
    r"((?:[,:](?= )|[;—]| [-–] (?=[A-Za-z]{2})|(?= \([a-z]{2})"
    r"|(?= (?:but|so|because|since|although|though)\b)) ?)"
)
_QUOTED = re.compile(r"""(?<!\w)(?:"[^"]{1,80}"|'[^']{1,80}(?:'\w[^']{0,40})?'(?!\w))""")

CONCLUSION = re.compile(r"(?i)\W*(?:so|therefore|thus|hence|in conclusion|finally)\b")
# What follows one of these explains an answer, and is not part of it.
EXPLANATION = re.compile(
    r"(?i),? \b(?:because|since|as|given that)\b|, which\b|; | [-–—] (?=[a-z])|—"
)
# A sentence that starts like this shows that the work is still going on.
WORKING = re.compile(
    r"(?i)\W*(?:(?:first|next|then|now)(?:,| I| we| let)|step\b|to (?:find|solve|get|calculate"
    r"|see(?! why)|determine)|let(?:'s| us| me(?! know))"
    r"|(?:i|we) (?:still |also )?(?:need|must|have to)\b)"
)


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
    return [sentence.strip() for sentence in sentences if re.search(r"[^\s.…#*_-]", sentence)]


def asserted(sentence: str, question: str = "") -> str:
    """Return a sentence without the clauses that deny, reject or only suppose something.

    A denial that repeats the question's own, as in "The one that is not a metal is", stays.
    """
    echoes = _DENIAL.search(question) or re.search(r"\b(?:NOT|except|EXCEPT|no)\b", question)
    parts, kept = _CLAUSE_END.split(sentence), []
    for clause, end in zip(parts[::2], [*parts[1::2], ""], strict=True):
        clause = _REJECTED.sub("", clause)
        words = _QUOTED.sub('""', clause).strip()
        denial = _DENIAL.search(words)
        if denial and echoes and _is_echo(words, denial, question):
            denial = None
        if not denial and not _SUPPOSITION.search(words):
            kept.append(clause + end)
    return "".join(kept).strip(" ,;:")


def _is_echo(clause: str, denial: re.Match[str], question: str) -> bool:
    denied = " ".join(clause[denial.end() :].split()[:2]).strip(".!").lower()
    return bool(denied) and f"{denial[0][-1]} {denied}" in question.lower()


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


def stops_mid_sentence(reply: str) -> bool:
    """Return whether a reply is more than a bare answer, and has no mark that ends it."""
    is_prose = len(reply.split()) > 2 or len(re.findall(r"[\u3040-\u9fff]", reply)) > 8
    return is_prose and not re.search(r"[.!?。！？][\W_]*\Z", reply[-20:])
