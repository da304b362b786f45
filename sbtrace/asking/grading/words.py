"""Read an answer in words: a short phrase such as a name, an option's letter, or yes or no."""

import re
import string
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from sbtrace.asking.grading.kind import (
    BOXED,
    CONCLUSION,
    DENIAL,
    DOUBT,
    EXPLANATION,
    SUPPOSITION,
    WORKING,
    Kind,
    Reading,
    tidy,
)
from sbtrace.asking.grading.numeric import in_digits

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

_AFFIRMS = {"yes": True, "true": True, "no": False, "false": False}
_OPTION = r"(?i:(?:the )?(?:option|choice|letter) )"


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


class Letters(Kind):
    """Reads the option that a reply names, by its letter or by its whole text."""

    is_one_token = True

    def __init__(self, correct: str, question: str, options: Sequence[str]) -> None:
        super().__init__(correct, question)
        letters = string.ascii_uppercase[: len(options)]
        texts = (words_of(tidy(str(option))) for option in options)
        pairs = zip(letters, texts, strict=False)
        self.texts = {letter: text for letter, text in pairs if text != words_of(letter)}
        self.letters = letters
        # "A" and "I" are also words, so a word may follow them only if it cannot follow those.
        self.letter = (
            rf"(?<![\w'])(?![AI] (?!is\b|because|since|or\b|and\b|as\b)\w)([{letters}])"
            r"(?!\w|['+#-]\w|[+#]|\.[A-Za-z])"
        )

    def without_lists(self, sentences: Sequence[str]) -> list[str]:
        label = re.compile(rf"\W*{_OPTION}?\(?([{self.letters}])(?:[.):] |\) ?| [-–] )\W*\w")
        found = [label.match(sentence) for sentence in sentences]
        if len({match[1] for match in found if match}) < 2:
            return list(sentences)
        # "B. viola" is still the answer if it opens a reply that then lists every option.
        labels = [match[1] for match in found if match]
        opens = bool(found[0]) and labels.count(labels[0]) > 1 and labels[0] != labels[1] == "A"
        return [
            sentence
            for index, (sentence, match) in enumerate(zip(sentences, found, strict=True))
            if not match or (opens and not index) or re.search(r"(?i)answer(?: is|:)", sentence)
        ]

    def alone(self, sentence: str) -> Reading:
        if re.match(rf"\W*{_OPTION}?\W*[A-Za-z](?:[^\w\s']|\s*$| [-–(]| because\b)", sentence):
            return self.announced(sentence)
        return self._with_text(sentence)

    def announced(self, phrase: str) -> Reading:
        small = re.fullmatch(rf"\W*{_OPTION}?\W*([a-z])\W*|\(?([a-z])\) .*", phrase)
        if small and not self._with_text(phrase):
            phrase = (small[1] or small[2]).upper()
        found = re.match(
            rf"[\W\\]*(?:{_OPTION}|(?i:clearly|probably|likely) )?\W*{self.letter}", phrase
        )
        if not found:
            whole = self._with_text(phrase) or self._with_text(EXPLANATION.split(phrase)[0])
            return DOUBT if not whole and DENIAL.match(phrase) else whole
        letter, rest = found[1], phrase[found.end() :]
        own = words_of(rest).startswith(self.texts.get(letter, "\0"))
        if own and words_of(rest) == self.texts[letter]:
            return letter
        joined = rf"\W*(?:(?:and|or)\W+)?{_OPTION}?|.*\b(?:or|maybe|actually|but|perhaps)\b.*?"
        second = re.match(rf"(?:{joined}){self.letter}", rest)
        is_rejected = re.match(
            r"(?i)\W*(?:is (?:not|wrong|incorrect)|isn't|wrong|incorrect)\b", rest
        )
        if is_rejected or rest.startswith("?") or (second and second[1] != letter and not own):
            return DOUBT
        # The text of another option after the letter leaves it open which was meant.
        return letter if self._with_text(rest) in (None, letter) else DOUBT

    def stated(self, sentence: str, earlier: str) -> Reading:
        sentence = BOXED.sub(r"\1", sentence)
        clause = re.split(r"(?i)\b(?:so|therefore|thus|hence)\b", sentence)[-1]
        clause = re.sub(rf",? (?:and )?not \(?{self.letter}\)?", "", EXPLANATION.split(clause)[0])
        patterns = [
            rf"(?:\b(?:is|be|with|leaves)|'s|:)\W+{_OPTION}?\W*{self.letter}",
            rf"{self.letter}\W*(?:\([^()]*\) )?is (?:the )?(?:correct|right|best|answer|my)\b",
            rf"^\W*{_OPTION}?\W*{self.letter}\W*$",
            rf"\bis (?:[\w-]+ ){{1,4}}\({self.letter}\)\W*$",
        ]
        named = {letter for pattern in patterns for letter in re.findall(pattern, clause)}
        mentioned = set(re.findall(self.letter, clause))
        if not named and (not earlier or CONCLUSION.match(sentence)):
            named = self._mentioned(clause)
            named = {letter for letter in named if self._is_chosen(letter, clause)} and named
        if not named:
            return None
        is_sure = not DENIAL.search(clause) and not SUPPOSITION.search(clause)
        return named.pop() if is_sure and len(named | mentioned) == 1 else DOUBT

    def is_correct(self, answer: str) -> bool:
        return answer == self.correct

    def _with_text(self, text: str) -> Reading:
        """Return the option whose whole text this is, or DOUBT if several options have it."""
        said = {words_of(text), re.sub(r"^ (?:the|an?) ", " ", words_of(text))}
        found = [letter for letter, own in self.texts.items() if own in said]
        return None if not found else found[0] if len(found) == 1 else DOUBT

    def _is_chosen(self, letter: str, clause: str) -> bool:
        """Return whether a clause ends by naming an option, or says of it just what was asked."""
        words, text = words_of(clause), self.texts[letter]
        rest = set(words.replace(text, " ").split()) - {"the", "a", "an", letter.lower()}
        as_asked = rest <= set(words_of(self.question).split())
        return bool(re.search(r"\b(?:is|are|be)\b|'s\b", clause)) and (
            words.endswith(text) or as_asked
        )

    def _mentioned(self, text: str) -> set[str]:
        return {letter for letter, own in self.texts.items() if own in words_of(text)}


def is_yes_or_no(answer: str) -> bool:
    """Return whether an answer is yes, no, true or false."""
    return answer.casefold().rstrip(".") in _AFFIRMS


class YesOrNo(Kind):
    """Reads yes or no. True counts as yes, and false as no."""

    is_one_token = True
    # "No" is an answer only where no noun follows it, as one does in "no idea".
    _WORD = r"\b(yes|no|true|false)\b(?=\s*(?:$|[^\w\s'-]|- )| (?:because|since|it|and|or|as)\b)"

    # This yes or no is about helping, and not about the question.
    _WILLING = re.compile(
        r"(?i)\b(?:yes|no)\W{1,5}(?=(?:(?:I.m )?sorry\W+)?(?:but )?I(?:['’]\w+)?(?: [\w'’]+){1,3}? "
        r"(?<!the )(?:help|assist|answer|comply|do that)\b)"
    )
    _LABELLED = re.compile(rf"(?i)(?!.*(?:answer|verdict|conclusion))[^:]+: {_WORD}")

    def prepared(self, reply: str) -> str:
        return self._WILLING.sub("", reply)

    def without_lists(self, sentences: Sequence[str]) -> list[str]:
        """Leave out the answers to questions that the reply puts to itself on the way."""
        asked = {*words_of(self.question).split(), "so", "is", "it", "the", "answer"}
        is_checklist = sum(bool(self._LABELLED.match(sentence)) for sentence in sentences) > 1
        kept = []
        for before, sentence in pairwise(["", *sentences]):
            is_own = before.endswith("?") and not asked.issuperset(words_of(before).split())
            is_item = is_checklist and self._LABELLED.match(sentence)
            if not is_item and not (is_own and self.announced(sentence)):
                kept.append(sentence)
        return kept

    def alone(self, sentence: str) -> Reading:
        return self.announced(sentence)

    def announced(self, phrase: str) -> Reading:
        found = re.match(rf"(?i)\W*{self._WORD}", phrase)
        if not found:
            return DOUBT if DENIAL.match(phrase) else None
        rest = phrase[found.end() :]
        others = {_AFFIRMS[word.lower()] for word in re.findall(rf"(?i){self._WORD}", rest)}
        is_unsure = re.match(r"(?i)\?|\W*I (?:do not|don't|can't|cannot) (?:know|say|tell)", rest)
        return DOUBT if is_unsure or others - {_AFFIRMS[found[1].lower()]} else found[1].lower()

    def stated(self, sentence: str, earlier: str) -> Reading:
        sentence = BOXED.sub(r"\1", sentence)
        lead = r"(?:^|\b(?:so|therefore|thus|hence|is|be|say)\b|'s|[:,])\W*(?:not )?"
        found = list(re.finditer(rf"(?i){lead}{self._WORD}", sentence))
        if not found:
            return None
        before = re.split(r"(?i)[,;]|\bso\b", sentence[: found[-1].start(1)])[-1]
        is_sure = not DENIAL.search(before) and not SUPPOSITION.search(sentence)
        return self.announced(sentence[found[0].start(1) :]) if is_sure else DOUBT

    def same(self, one: str, other: str) -> bool:
        return _AFFIRMS.get(one) == _AFFIRMS.get(other)

    def shown(self, answer: str) -> str:
        return self.correct if self.is_correct(answer) else answer

    def is_correct(self, answer: str) -> bool:
        return self.same(answer, self.correct.casefold().rstrip("."))
