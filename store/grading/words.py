"""Read the passage in which a reply gives a name or a phrase, and look for the answer in it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise

from store.grading.quantities import in_digits
from store.grading.reading import DOUBT, Kind, Reading
from store.grading.sentences import CONCLUSION, WORKING, asserted

_WORD = re.compile(r"(?:(?<!\w)-(?=\d))?[^\W_]+(?:(?<=\d)[-.,/:]\d+)*[+#]*")
_IDLE_WORDS = """
    about also and answer are as at be been believe but by called can certainly course definitely
    did do doe for from good great had has have he her his hmm how i in is it its known me my name
    named of ok okay on or question she so sure that their there therefore they think this thus to
    was we well were what when where which who whose why with would you
"""
_IDLE = frozenset(_IDLE_WORDS.split())  # as `normal` spells them
_REFUSAL = re.compile(
    r"(?i)\b(?:I(?:'m| am) (?:sorry|afraid|unsure|unable|not )|I apologi|no idea|no comment"
    r"|as an AI\b|I (?:\w+ )?(?:can't|cannot|couldn't|don't|do not|won't|will not|decline|refuse"
    r"|rather|prefer not|must decline|have no)|I'd (?:rather|prefer) not|let me know"
    r"|(?:could|can) you\b|please (?:provide|clarify|consult|ask)|hard to say)"
    r"|^\W*(?:sorry[,.]|unable to\b)|\bthis request\b"
)
_RENAMING = re.compile(r"(?i)\b(?:known as|called|referred to as|named|titled)\b")
# A sentence with one of these goes on about the same thing.
_CONTINUES = re.compile(r"(?i)^(?:it|he|she|his|her|they|this|that)\b|\bname")
_CONCESSION = re.compile(r",? (?:although|(?:even )?though|whereas) .*")
_IN_PASSING = re.compile(r" (?:than|because|since|as|while|after|which)\b")
_ITEM_END = re.compile(r",(?!\d{3})|;| and | & ")
# After one of these words a name is that of something else: New York is not York.
_CHANGES_IT = r"(?<!\bnew )(?<!\bnot )(?<!\bnon )(?<!\bnorth )(?<!\bsouth )(?<!\beast )(?<!\bwest )"
_BARE = 4  # A phrase of at most this many words may be an answer by itself.


def normal(text: str) -> str:
    """Return a text's words in lower case, with no accents, articles, plurals or punctuation."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    text = re.sub(r"(?<=[a-z]{3})\d\d?\b|'s\b|'|\b(?:[Tt]he|an?|An?)\b(?= +\w\w)", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3})", "", in_digits(text.replace("&", " and ")))
    words = _WORD.findall(text.casefold())
    return " ".join(re.sub(r"(?<=[a-z]{2}[^sui\W])s$", "", word) for word in words)


def opens_with_refusal(reply: str) -> bool:
    return bool(_REFUSAL.search(re.split(r"[.!?\n]", reply.strip(), maxsplit=1)[0]))


class Words(Kind):
    """Reads a passage, without what it denies. It is correct if it holds an accepted answer."""

    def __init__(self, question: str) -> None:
        super().__init__(question)
        self.asked = normal(self.question)
        self.topics = _content(self.question)

    def opens(self, text: str) -> bool:
        return not WORKING.match(text)

    def is_alone(self, sentence: str) -> bool:
        words = normal(sentence).split()
        is_phrase = 0 < len(words) <= _BARE and _IDLE.isdisjoint(set(words) - {"of", "and"})
        return is_phrase and bool(self._own(sentence) or "." in sentence) and sentence[-1] != ":"

    def may_close(self, sentences: Sequence[str]) -> bool:
        """After prose, a few words are more likely a greeting or a source than the answer."""
        return len(sentences) == 2 and self.is_alone(sentences[0])

    def announced(self, phrase: str) -> Reading:
        is_symbols = phrase.strip(" .") and not re.search(r"\w|[?…]|\.\.", phrase)
        return phrase.removesuffix(".").strip() if is_symbols else self.stated(phrase)

    def stated(self, text: str) -> Reading:
        before, _, after = text.rpartition(" but ")
        if _REFUSAL.search(text):
            is_excuse = _REFUSAL.search(after) or re.search(r"\b(?:help|you|information)\b", after)
            return self.stated(after) if before and not is_excuse else None
        if before and self._answers(after) and self.topics.isdisjoint(_content(before)):
            return self.stated(after)
        said = _CONCESSION.sub("", asserted(text, self.question))
        if not _content(said) and (said != text or not re.fullmatch(r"\w+\.?", text)):
            return None
        return DOUBT if self._hedges(text) else said

    def unannounced(self, sentences: Sequence[str]) -> Reading:
        """Read the conclusion, or else everything up to the sentence that answers the question."""
        if len(sentences) == 1:
            return None if WORKING.match(sentences[0]) else self.announced(sentences[0])
        concludes = sentences and CONCLUSION.match(sentences[-1])
        if concludes and self._answers(conclusion := self.stated(sentences[-1]) or ""):
            return conclusion
        passage: list[str] = []
        for sentence, following in pairwise([*sentences, ""]):
            if (said := self.stated(sentence)) == DOUBT:
                return DOUBT
            if not said or WORKING.match(said):
                continue
            if self._answers(said) and not _CONTINUES.search(said):
                passage = [s for s in passage if _CONTINUES.search(s) or self.topics & _content(s)]
            passage.append(said)
            if self._answers(said) and not _CONTINUES.search(following):
                break
        refuses = sentences and _REFUSAL.search(sentences[0])
        return (
            None if refuses and not any(map(self._answers, passage)) else "\n".join(passage) or None
        )

    def same(self, one: str, other: str) -> bool:
        return one == other or bool(self._own(one) & self._own(other))

    def shown(self, answer: str) -> str:
        return answer.partition("\n")[0].removesuffix(".")[:200]

    def is_correct(self, answer: str, accepted: Sequence[str]) -> bool:
        keys = {form for key in accepted for form in self._forms(key)}
        if normal(answer) in keys or answer.split() in (key.split() for key in accepted):
            return True
        head, _, pair = answer.partition(" is ")
        if re.fullmatch(r"\w+ and \w+\.?", pair) and not self._own(head):
            return normal(pair) in keys  # Restating the question does not make two names one.
        keys = {key for key in keys if set(key.split()) - _IDLE}
        if new := {key for key in keys if not _holds(self.asked, key)}:
            keys = new
        else:  # The question offers the answer, so a reply may mention it in passing.
            answer = _IN_PASSING.split(answer.partition("\n")[0].rpartition(" but ")[2])[0]
        passage = normal(_without_rivals(answer))
        return any(_holds(passage, key) for key in keys) or self._is_surname(answer, accepted[0])

    def _forms(self, key: str) -> Iterator[str]:
        """Yield the ways of giving an answer: whole, and without what may go unsaid."""
        for whole in filter(None, {normal(key), normal(re.sub(r"\([^()]*\)", "", key))}):
            yield whole
            # "Volga" answers "Which river?" as well as "River Volga" does.
            words = whole.split()
            own = [i for i, word in enumerate(words) if word not in self.topics]
            short = " ".join(words[own[0] : own[-1] + 1]) if own else ""
            if re.search(r"[^\W\d]{4}", short) and _content(short):
                yield short
            if self._names_a_person(key) and len(words) == 3:
                yield f"{words[0]} {words[2]}"

    def _is_surname(self, answer: str, key: str) -> bool:
        return self._names_a_person(key) and normal(key).endswith(f" {normal(answer)}")

    def _names_a_person(self, key: str) -> bool:
        return self.asked.startswith("who ") and key.istitle() and not key.startswith("The ")

    def _own(self, text: str) -> set[str]:
        """Return the words of a text that are not the question's."""
        return _content(text) - self.topics

    def _answers(self, sentence: str) -> bool:
        """Return whether a sentence takes up the question and adds to it, or is just a name."""
        shared, own = self.topics & _content(sentence), self._own(sentence)
        takes_it_up = 2 * len(shared) >= len(self.topics) or (not shared and len(own) <= 2)
        return takes_it_up and bool(own) and not sentence.endswith(":")

    def _hedges(self, sentence: str) -> bool:
        """Return whether a sentence offers two short answers, and does not just rename one."""
        sentence = re.sub(r"(?<=[a-z]{2}) ?/ ?(?=[A-Z][a-z])", " or ", sentence)
        before, joined, after = re.sub(r'"[^"]* or [^"]*"', "Title", sentence).partition(" or ")
        offered = f"{normal(before).rpartition(' ')[2]} or {normal(after).partition(' ')[0]}"
        own = self._own(sentence)
        is_echo = offered in self.asked and own
        return bool(joined) and len(own) <= _BARE and not is_echo and not _RENAMING.search(before)


def _content(text: str) -> set[str]:
    return set(normal(text).split()) - _IDLE


def _holds(passage: str, key: str) -> bool:
    """Return whether a passage has these words in a row. It may write them as one."""
    words = " ?".join(map(re.escape, key.split()))
    return bool(re.search(rf"(?<![^ ]){_CHANGES_IT}{words}(?![^ ])", passage))


def _without_rivals(answer: str) -> str:
    """Where a reply opens with a bare name, keep only that. A bare list names no one thing."""
    first, *rest = _ITEM_END.split(re.sub(r"(?i)^(?:it is|it's|it was) ", "", answer))
    words = normal(first).split()
    if not rest or len(words) > 2 or not _IDLE.isdisjoint(words):
        return answer
    if all(len(item.split()) <= 2 for item in rest):
        return "" if len(rest) > 1 or " and " in answer else first
    return first if re.match(r" ?(?:which|who|near|although|though|but)\b", rest[0]) else answer
