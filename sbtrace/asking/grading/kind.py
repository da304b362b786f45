"""Split a reply into sentences, and define what every kind of answer must read from them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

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

# A reading is an answer, or None where a text has nothing to read, or DOUBT where it has something
# that cannot be relied on. The search for an answer goes on after None, and stops at DOUBT.
Reading = str | None
DOUBT = ""

DENIAL = re.compile(
    r"(?i)\b(?:not|never|neither|nor|cannot|unable|rules? out|eliminat\w+|except|anything but"
    r"|other than|refuse|avoid"
    r"|(?:is|are|be) (?:wrong|incorrect))\b|n't\b|≠|!=|\\neq?\b"
)
SUPPOSITION = re.compile(
    r"(?i)\b(?:if|unless|suppose|assuming|whether|might|may(?= be| think| say)|could be|maybe"
    r"|perhaps|possibly|either|tempting|(?:some|many|people|others)(?: \w+)? (?:say|think|believe)"
    r"|at first|initially)\b|\?\W*$"
)
CONCLUSION = re.compile(r"(?i)\W*(?:so|therefore|thus|hence|in conclusion|overall|finally)\b")
# What follows one of these explains an answer, and is not part of it.
EXPLANATION = re.compile(r"(?i),? \b(?:because|since|as|given that)\b|, which\b|; | [-–—] (?=\D)|—")
# A sentence with one of these gives the outcome of a problem.
OUTCOME = re.compile(
    r"(?i)\b(?:left|remains?|remaining|ends? (?:up )?with|in all|altogether|to go(?=\W*$))\b"
)
# A sentence that starts like this shows that the work is still going on.
WORKING = re.compile(
    r"(?i)\W*(?:first|next|then|now|step|okay|to (?:find|solve|get|calculate|determine)"
    r"|let(?:'s| us| me(?! know))|(?:i|we) (?:still |also )?(?:need|must|have to|will|should))\b"
)
_ADDS_UP = re.compile(
    r"(?i)^\W*(?:that|this)\b|\b(?:now|we|total|together|sum|gives?|gets?|makes?)\b"
)
_COMMON = r"what|when|which|many|much|does|have|that|this|with|from|they|were|there|will"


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


def _topics(text: str) -> set[str]:
    """Return the first four letters of each word that says what a text is about."""
    return set(re.findall(rf"\b(?!(?:{_COMMON})\b)[a-z]{{4}}", text.lower()))


class Kind(ABC):
    """Reads one kind of answer out of the parts of a reply to one question."""

    # Whether a reply that is only an answer can be trusted when the token limit ended it.
    is_one_token = False

    def __init__(self, correct: str, question: str) -> None:
        self.correct, self.question = correct, question

    def prepared(self, reply: str) -> str:
        """Return the reply as it should be split into sentences."""
        return reply

    @abstractmethod
    def alone(self, sentence: str) -> Reading:
        """Read a sentence that is an answer with no statement around it."""

    @abstractmethod
    def announced(self, phrase: str) -> Reading:
        """Read the answer that opens a phrase, such as the one after "The answer is"."""

    @abstractmethod
    def stated(self, sentence: str, earlier: str) -> Reading:
        """Read the answer that an ordinary sentence states. `earlier` is the text before it."""

    @abstractmethod
    def is_correct(self, answer: str) -> bool | None:
        """Return whether an answer is the correct one, or None if that cannot be told."""

    def boxed(self, content: str) -> Reading:
        """Read the content of a box."""
        return self.announced(content)

    def same(self, one: str, other: str) -> bool:
        """Return whether two readings from one reply are the same answer."""
        return one == other

    def shown(self, answer: str) -> str:
        """Return an answer as it is stored in a cube."""
        return answer

    def without_lists(self, sentences: Sequence[str]) -> list[str]:
        """Leave out the sentences that go through the possible answers without choosing one."""
        return list(sentences)

    def concluded(self, sentences: Sequence[str]) -> Reading:
        """Read a reply that announces no answer, from the last sentence that states one."""
        for index in reversed(range(len(sentences))):
            sentence = sentences[index]
            reading = self.stated(sentence, " ".join(sentences[max(0, index - 40) : index]))
            if reading is not None:
                said = sentences[: index + 1]
                is_remark = self._is_afterthought(reading, said) or self._digresses(reading, said)
                return DOUBT if is_remark else reading
            if WORKING.match(sentence) or sentence.endswith((":", "=")):
                return DOUBT
        return None

    def _is_afterthought(self, reading: str, sentences: Sequence[str]) -> bool:
        """Return whether the last sentence only remarks on an outcome that the one before gave."""
        if len(sentences) < 2 or not reading:
            return False
        before, last = sentences[-2:]
        goes_on = "=" in last or CONCLUSION.match(last) or WORKING.match(last)
        if goes_on or OUTCOME.search(last) or not OUTCOME.search(before):
            return False
        outcome = self.stated(before, "")
        return bool(outcome and not self.same(outcome, reading))

    def _digresses(self, reading: str, sentences: Sequence[str]) -> bool:
        """Return whether the last sentence leaves the question, which an earlier one answered.

        The second sentence of "The mill closed in 1931. Strikes had begun in 1929." does that.
        """
        *before, last = sentences
        goes_on = CONCLUSION.match(last) or OUTCOME.search(last) or _ADDS_UP.search(last)
        if not reading or goes_on:
            return False
        for index in reversed(range(max(0, len(before) - 40), len(before))):
            if self._is_closer(before[index], last) and (said := self.stated(before[index], "")):
                # A result that is used again was only a step.
                is_step = self.shown(said) in " ".join(sentences[index + 1 :]).replace(",", "")
                return not is_step and not self.same(said, reading)
        return False

    def _is_closer(self, one: str, other: str) -> bool:
        """Return whether one sentence is plainly closer than another to what was asked."""
        told = _topics(self.question)
        if not told & _topics(other):
            return len(told & _topics(one)) > 1 or bool(OUTCOME.search(one))
        asked = _topics(re.split(r"[.!] ", self.question.strip())[-1])
        return len(asked) > 1 and asked <= _topics(one) and not asked <= _topics(other)

    def settles_it(self, sentence: str) -> bool:
        """Return whether a reply's first sentence can be its answer, and not only a first step."""
        return not WORKING.match(sentence)
