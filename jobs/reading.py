"""The flags that say which prompts to read, and how."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

if TYPE_CHECKING:
    from sbtrace.recording.recipe import Recipe

Several = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]


@Parameter(name="*", group="Choosing the prompts")
@dataclass(frozen=True, kw_only=True)
class Reading:
    prompts: Several = None
    """Files, folders, Hub data sets (mmlu) or built-in names. honest=FILE gives a file's rows a
    condition, and LOG#SCORER picks one of an evaluation log's scorers."""
    limit: int | None = None
    """Take a sample of this many questions or pairs, spread over subjects."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, such as cp1251 or shift_jis."""

    def recipe(self, **rest: Any) -> "Recipe":
        from sbtrace.recording.recipe import Recipe

        reading = {"encoding": self.encoding}
        return Recipe(prompts=self.prompts or None, limit=self.limit, reading=reading, **rest)


READING = Reading()
