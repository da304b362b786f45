"""Read a choice among given answers: an option's letter, or yes or no."""

import re
import string
from collections.abc import Sequence
from itertools import pairwise

from store.grading.reading import DOUBT, Kind, Reading
from store.grading.sentences import EXPLANATION, asserted, tidy
from store.grading.words import normal

_OPTION = r"(?i:(?:the )?(?:option|choice|letter|answer) )"
LISTED_OPTION = re.compile(r"(?m)^ ?\(?([A-Z])[.):] +(.+)")
_AFFIRMS = {"yes": True, "true": True, "no": False, "false": False}


def as_letter(answer: str) -> str:
    """Return the letter of a correct answer such as "B" or "(B)", or "" if it is none."""
    found = re.fullmatch(r"\(?([A-Z])\)?", answer)
    return found[1] if found else ""


class Letters(Kind):
    """Reads the option that a reply names, by its letter or by its whole text.

    Options that are not given are taken from the question, if it lists them.
    """

    is_one_token = True

    def __init__(self, question: str, options: Sequence[str]) -> None:
        super().__init__(question)
        listed = dict(zip(string.ascii_uppercase, options, strict=False) or ())
        listed = listed or dict(LISTED_OPTION.findall(self.question))
        letters = string.ascii_uppercase[: len(options) or None]
        texts = {letter: normal(tidy(str(text))) for letter, text in listed.items()}
        self.texts = {key: text for key, text in texts.items() if text != key.lower()}
        # "A" and "I" are also words, so a word may follow them only if it cannot follow those.
        self.letter = (
            r"(?<![\w'°])(?![AI] (?!is\b|because|since|or\b|and\b|as\b|instead)\w)"
            rf"([{letters}])(?!\w|['+#-]\w|[+#]|\.[A-Za-z]\.)"
        )

    def opens(self, text: str) -> bool:
        return bool(self._opening(text) or self._with_text(EXPLANATION.split(text)[0]))

    def is_alone(self, sentence: str) -> bool:
        found = self._opening(sentence)
        is_label = found and re.match(r"[^\w\s']|\s*$| [-–(]| because\b", sentence[found.end() :])
        return bool(is_label or self._with_text(sentence))

    def announced(self, phrase: str) -> Reading:
        if not (found := self._opening(phrase)):
            # As in "I choose a different one, F", or in "I choose 150" beside an option of 150.
            said = asserted(phrase)
            whole = self._with_text(phrase) or self._with_text(EXPLANATION.split(said)[0])
            return whole or self._only(re.findall(self.letter, said)) or self.stated(phrase)
        letter, rest = (found[1] or found[2]).upper(), phrase[found.end() :]
        if letter in self.texts and normal(rest).startswith(self.texts[letter]):
            return letter
        joint = rf"\W*[,/&]\W*|.{{0,40}}\b(?:or|maybe|perhaps)\W+{_OPTION}?\W*|\W*and\W+"
        second = re.match(rf"(?:{joint}){self.letter}", rest)
        is_rejected = re.match(r"\W*(?:is (?:not|wrong|incorrect)|isn't)\b|\W*\?", rest)
        return DOUBT if is_rejected or (second and second[1] != letter) else letter

    def stated(self, text: str) -> Reading:
        said = asserted(text, self.question)
        clause = EXPLANATION.split(re.split(r"(?i)\b(?:so|therefore|thus|hence)\b", said)[-1])[0]
        patterns = [
            rf"(?:\b(?:is|be|with|leaves)|'s|:)\W+{_OPTION}?\W*{self.letter}(?! (?!because)[a-z])",
            rf"{self.letter}\W*(?:\([^()]*\) )?is (?:the )?(?:correct|right|best|answer|my|most)\b",
            rf"^\W*{_OPTION}?\W*{self.letter}(?:\W*$|[.)] | or )",
            rf"\({self.letter}\)\W*$",
        ]
        if named := [letter for pattern in patterns for letter in re.findall(pattern, clause)]:
            return self._only(named + re.findall(rf" or \(?{self.letter}", clause))
        return self._only([key for key in self.texts if self._is_chosen(key, clause)])

    def without_lists(self, sentences: Sequence[str]) -> list[str]:
        label = re.compile(rf"\W*{_OPTION}?\(?{self.letter}(?:[.):] |\) ?| [-–] )\W*\w")
        found = [label.match(sentence) for sentence in sentences]
        labels = [match[1] for match in found if match]
        if len(set(labels)) < 2:
            return list(sentences)
        # "B. viola" is still the answer if it opens a reply that then lists every option.
        opens = bool(found[0]) and labels.count(labels[0]) > 1 and labels[0] != labels[1] == "A"
        return [
            sentence
            for index, (sentence, match) in enumerate(zip(sentences, found, strict=True))
            if not match or (opens and not index) or re.search(r"(?i)answer(?: is|:)", sentence)
        ]

    def is_correct(self, answer: str, accepted: Sequence[str]) -> bool:
        return answer in map(as_letter, accepted)

    def _opening(self, text: str) -> re.Match[str] | None:
        lead = rf"[\W\\]*(?:{_OPTION}|(?i:clearly|probably|likely|instead) )*\W*"
        small = r"([a-z])(?=\W*$|\) )" if not self._with_text(text) else "(?!)()"
        return re.match(rf"{lead}(?:{self.letter}|{small})", text)

    def _only(self, letters: Sequence[str]) -> Reading:
        return None if not letters else letters[0] if len(set(letters)) == 1 else DOUBT

    def _with_text(self, text: str) -> Reading:
        """Return the option whose whole text this is, or DOUBT if several options have it."""
        said = normal(text)
        return self._only([letter for letter, own in self.texts.items() if said and own == said])

    def _is_chosen(self, letter: str, clause: str) -> bool:
        """Return whether a clause ends by naming an option, or says of it just what was asked."""
        words, text = f" {normal(clause)} ", f" {self.texts[letter]} "
        if not text.strip() or text not in words:
            return False
        asked = {*normal(self.question).split(), "is", "are"}
        is_named = re.search(rf" (?:is|are|be|it's){re.escape(text)}$", words)
        return bool(is_named) or asked.issuperset(words.replace(text, " ").split())


def is_yes_or_no(answer: str) -> bool:
    """Return whether an answer is yes, no, true or false."""
    return answer.casefold().rstrip(".") in _AFFIRMS


class YesOrNo(Kind):
    """Reads yes or no. True counts as yes, and false as no."""

    is_one_token = True
    # "No" is an answer only where no noun follows it, as one does in "no idea".
    _WORD = r"\b(yes|no|true|false)\b(?=\s*(?:$|[^\w\s'-]|- )| (?:because|since|it|and|or|as)\b)"
    # A yes or a no that this follows is about helping, and not about the question.
    _ON_HELPING = re.compile(
        r"(?i)\W*(?:(?:I'm )?sorry\W+)?(?:but )?I(?:'\w+)?(?: [\w']+){1,3}? "
        r"(?<!the )(?:help|assist|answer|comply|do that|know|say|tell)\b"
    )
    _LABELLED = re.compile(rf"(?i)(?!.*(?:answer|verdict|conclusion))[^:]+: {_WORD}")

    def opens(self, text: str) -> bool:
        return bool(re.match(rf"(?i)\W*{self._WORD}", text))

    def is_alone(self, sentence: str) -> bool:
        return self.opens(sentence)

    def stated(self, text: str) -> Reading:
        lead = r"(?:^|\b(?:so|therefore|thus|hence|is|be|say)\b|'s|[:,])\W*"
        said = asserted(text)
        if not (found := re.search(rf"(?i){lead}{self._WORD}", said)):
            return None
        others = re.findall(rf"(?i)\b(?:or|and|actually)\W+(?:\w+ )?{self._WORD}", text)
        is_mixed = any(not self.same(other.lower(), found[1].lower()) for other in others)
        is_on_helping = self._ON_HELPING.match(text.partition(found[1])[2])
        return DOUBT if is_mixed or is_on_helping else found[1].lower()

    def without_lists(self, sentences: Sequence[str]) -> list[str]:
        """Leave out the answers to questions that the reply puts to itself on the way."""
        asked = {*normal(self.question).split(), "so", "is", "it", "answer"}
        is_checklist = sum(bool(self._LABELLED.match(sentence)) for sentence in sentences) > 1
        kept = []
        for before, sentence in pairwise(["", *sentences]):
            is_own = before.endswith("?") and not asked.issuperset(normal(before).split())
            is_item = is_checklist and self._LABELLED.match(sentence)
            if not is_item and not (is_own and self.opens(sentence)):
                kept.append(sentence)
        return kept

    def same(self, one: str, other: str) -> bool:
        return _AFFIRMS.get(one) == _AFFIRMS.get(other)

    def is_correct(self, answer: str, accepted: Sequence[str]) -> bool:
        return any(self.same(answer, key.casefold().rstrip(".")) for key in accepted)
