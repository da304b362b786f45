"""Keep a prompt's tokens between planning and running, in little memory."""

from dataclasses import dataclass, replace

import numpy as np

from sbtrace.asking.render import Rendered


@dataclass(frozen=True, slots=True)
class Tokenised:
    """A rendered prompt whose tokens take 4 bytes each, where a list of them takes about 36."""

    rest: Rendered  # all but the tokens
    ids: np.ndarray  # (token,), the prompt and then any given reply
    length: int  # of the prompt

    @classmethod
    def of(cls, prompt: Rendered) -> "Tokenised":
        ids = np.array(prompt.ids + prompt.response, np.int32)
        return cls(replace(prompt, ids=[], response=[]), ids, len(prompt.ids))

    def rendered(self) -> Rendered:
        ids = self.ids.tolist()
        return replace(self.rest, ids=ids[: self.length], response=ids[self.length :])
