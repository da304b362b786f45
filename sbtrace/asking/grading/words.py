"""Read a short answer in words, such as a name."""

import re
import unicodedata
from collections.abc import Sequence

from sbtrace.asking.grading.kind import (
    CONCLUSION,
    DENIAL,
    DOUBT,
    SUPPOSITION,
    WORKING,
    Kind,
    Reading,
)
from sbtrace.asking.grading.quantities import in_digits
from sbtrace.asking.grading.sentences import BOXED

_WORD = r"(?:(?<!\w)-(?=\d))?\w+(?:['’]\w+|(?<=\d)[.,/:]\d+)*[+#]*"
_CLAUSE_END = r"(?i)[,;:](?!\d)|[()—]| [-–] |\b(?=(?:because|since|which|who|but|although)\b)"
_FILLER = "a an the it it's its that that's this is was are were be would of in i think believe"
_FILLER += " so therefore thus hence sure well course certainly answer step definitely clearly"
_FILLER += " hmm okay ok yes done thanks"
_FILLERS = frozenset(_FILLER.split())
_OTHER_THING = {"old", "former", "previous", "second", "next", "wrong", "other", "first", "last"}
_REFUSAL = re.compile(r"(?i)\b(?:sorry|no idea|unsure|unknown|unclear|as an ai|decline|refuse)\b")
_RIVAL = re.compile(r"(?i)\b(?:or|but|however|actually|instead|although|though|now|today)\b")
_MISCONCEPTION = re.compile(r"([,(] ?not \w+),? as (?:many|some|people)(?: \w+)? (?:think|believe)")
_DATED = re.compile(r"(?:(?:and (?:was )?(?:first )?\w+ed )?in \d+ )?")


def words_of(text: str) -> str:
    """Return a text's words in lower case, with a space around each and no punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return f" {' '.join(re.findall(_WORD, text)) or text.strip()} "


def _normal(text: str) -> str:
    """Return `words_of` a text without accents, and with its numbers in digits."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return words_of(in_digits(plain))


class Words(Kind):
    """Reads a phrase. It is correct if it names the correct answer as its own, and nothing else.

    A phrase that only mentions the correct answer, as "Lyon, south of Paris" does, is in doubt.
    """

    def __init__(self, correct: str, question: str) -> None:
        super().__init__(correct, question)
        self.wanted = re.sub(r"^ (?:the|an?) (?=\S)", " ", _normal(correct))
        self.idle = _FILLERS | set(_normal(question).split())

    def prepared(self, reply: str) -> str:
        reply = _MISCONCEPTION.sub(r"\1", reply)
        # The punctuation in "J. K. Rowling" or "Portland, Maine" ends no sentence and no clause.
        parts = re.split(r"[.,;:!?] ", self.correct)
        pattern = r"[.,;:!?]? ?".join(map(re.escape, parts))
        return re.sub(f"(?i){pattern}", lambda _: " ".join(parts), reply) if parts[1:] else reply

    def alone(self, sentence: str) -> Reading:
        extra = self._extra(sentence, _FILLERS)
        is_correct = self.wanted in _normal(sentence) and not extra and not sentence.endswith("?")
        is_short = extra and re.fullmatch(r"(?:[A-Z][\w'-]* ){0,2}\w[\w'-]*\.?", sentence)
        is_name = is_short and (" " not in sentence or sentence.istitle())
        return self._read(sentence) if is_correct or is_name else None

    def announced(self, phrase: str) -> Reading:
        if not re.search(r"\w", phrase) and phrase != self.correct:
            return None
        return None if WORKING.match(phrase) and not self._names_it(phrase) else self._read(phrase)

    def stated(self, sentence: str, earlier: str) -> Reading:
        """Read a sentence that looks like an answer. Others are remarks, which have no reading."""
        sentence = BOXED.sub(r"\1", sentence)
        if self._names_it(sentence):
            return self._read(sentence)
        words = _normal(sentence).split()
        own = [word for word in words if word not in self.idle]
        repeats_question = self._repeats_question(sentence) and len(own) <= 2
        is_rival = CONCLUSION.match(sentence) or _RIVAL.search(sentence) or len(words) <= 3
        return self._read(sentence) if own and (repeats_question or is_rival) else None

    def concluded(self, sentences: Sequence[str]) -> Reading:
        said = [s for s in sentences if self._extra(s, _FILLERS) or self.wanted in _normal(s)]
        readings = [r for r in (self.stated(sentence, "") for sentence in said) if r is not None]
        if not any(self.wanted in _normal(sentence) for sentence in said):
            if not said or WORKING.match(said[-1]):
                return None
            return readings[-1] if readings else self._read(said[0])
        if not readings or not self.is_correct(readings[-1]):
            # The correct answer came up, so another one counts only if the reply ends on it.
            ends_on_it = readings and readings[-1] == said[-1] and len(said) > 1
            return readings[-1] if ends_on_it else DOUBT
        if readings[-1] == said[-1]:
            # After another answer, "She was taught by X" is a remark, and does not answer X.
            last = said[-1]
            is_remark = self._extra(last, self.idle) and not self._repeats_question(last)
            return DOUBT if is_remark and not all(map(self.is_correct, readings)) else last
        # Remarks may follow an answer that opens the reply, unless they could be answers too.
        renamed = any(re.match(r"(?i)(?:it|that)(?: is|'s) (?-i:[A-Z])", s) for s in said[1:])
        return readings[-1] if self._names_it(said[0]) and not renamed else DOUBT

    def same(self, one: str, other: str) -> bool:
        both_correct = self.is_correct(one) and self.is_correct(other)
        return (
            bool(both_correct) or self._extra(one, self.idle) == self._extra(other, self.idle) != []
        )

    def is_correct(self, answer: str) -> bool | None:
        if self._names_it(answer):
            return True
        # Part of the correct answer, such as a surname, is neither right nor wrong.
        own = self._extra(answer, self.idle)
        is_part = own and f" {' '.join(own)} " in self.wanted
        return None if not answer or self.wanted in _normal(answer) or is_part else False

    def _read(self, text: str) -> Reading:
        if self._names_it(text):
            return text
        is_unsure = DENIAL.search(text) or SUPPOSITION.search(text) or _REFUSAL.search(text)
        return DOUBT if is_unsure else text

    def _extra(self, text: str, idle: frozenset[str]) -> list[str]:
        """Return the words of a text that are neither the correct answer nor `idle`."""
        words = _normal(text).replace(self.wanted, " ").split()
        return [word for word in words if word not in idle]

    def _names_it(self, text: str) -> bool:
        """Return whether the text's first clause of substance gives the correct answer."""
        if _normal(text) == self.wanted or _normal(text) == _normal(self.correct):
            return not text.endswith("?") or self.correct.endswith("?")
        clauses = [part for part in re.split(_CLAUSE_END, text) if re.search(r"\w", part)]
        at = next((i for i, part in enumerate(clauses) if self.wanted in _normal(part)), None)
        if at is None or any(self._extra(part, _FILLERS) for part in clauses[:at]):
            return False
        around = _normal(text).replace(self.wanted, " ")
        before, _, after = _normal(clauses[at]).partition(self.wanted)
        if SUPPOSITION.search(around + text[-1]) or _RIVAL.search(around):
            return False
        if DENIAL.search(f"{before} {after}") or re.search(r"\b(?:no|than|and)\b", before):
            return False
        if any(map(self._is_rival, clauses[at + 1 :])):
            return False
        # An option that the question itself offers, as in "Paris or Rome?", is never idle.
        is_offered = self.wanted in _normal(self.question)
        if not self._extra(clauses[at], _FILLERS if is_offered else self.idle):
            return True
        if _DATED.fullmatch(after) and re.search(r"\b(?:by|called)(?: the| an?)?$", before):
            return not re.search(r"\w that\b", before)  # As in "a book that was praised by X".
        ends_with_it = not after and re.search(r"\b(?:is|was|are|were)(?: the| an?)?$", before)
        opens_with_it = not before.strip() and re.match(r"(?:is|was) the\b", after)
        return bool(ends_with_it or opens_with_it) and self._describes_answer(clauses[at])

    def _is_rival(self, clause: str) -> bool:
        """Return whether a clause after the correct answer could be giving another one."""
        if re.match(r"(?i) ?(?:not|because|since|which|who|it|on|in|at)\b", clause):
            return False
        is_statement = re.search(r"\b(?:is|was)\b", clause) and self._repeats_question(clause)
        return bool(self._extra(clause, self.idle) and (is_statement or len(clause.split()) <= 3))

    def _describes_answer(self, clause: str) -> bool:
        """Return whether a clause is about what was asked, such as a capital and no other city."""
        extra = self._extra(clause, self.idle)
        is_close = len(extra) <= 1 and not _OTHER_THING.intersection(extra)
        return self.idle <= _FILLERS | {"?"} or (is_close and self._repeats_question(clause))

    def _repeats_question(self, text: str) -> bool:
        return bool(set(_normal(text).split()) & (self.idle - _FILLERS))
