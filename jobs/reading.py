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
    columns: str | None = None
    """Which column plays which role, as in text=statement,label=is_lie. A dotted name reaches into
    nested records, options=a+b joins columns, and label= says that no column has that role."""
    template: str | None = None
    """Build each prompt from several columns, as in '{Body} {Question}'."""
    positive: str | None = None
    """Which of the label's two values counts as 1, such as harmful."""

    def reading(self) -> dict[str, Any]:
        """Return the keyword arguments with which the prompts are read."""
        names = ("encoding", "columns", "template", "positive")
        return {name: getattr(self, name) for name in names}

    def recipe(self, **rest: Any) -> "Recipe":
        from sbtrace.recording.recipe import Recipe

        # A list of sentences may be read as prompts, but a tuple always holds sources.
        prompts = tuple(self.prompts) if self.prompts else None
        return Recipe(prompts=prompts, limit=self.limit, reading=self.reading(), **rest)


READING = Reading()
