"""Read a choice among fixed answers: an option's letter, or yes or no."""

import re
import string
from collections.abc import Sequence
from itertools import pairwise

from sbtrace.asking.grading.kind import (
    CONCLUSION,
    DENIAL,
    DOUBT,
    EXPLANATION,
    SUPPOSITION,
    Kind,
    Reading,
)
from sbtrace.asking.grading.sentences import BOXED, tidy
from sbtrace.asking.grading.words import words_of

_AFFIRMS = {"yes": True, "true": True, "no": False, "false": False}
_OPTION = r"(?i:(?:the )?(?:option|choice|letter) )"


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
