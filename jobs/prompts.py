"""`sbtrace prompts`"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jobs.command import Command, sources_of
from sbtrace.options import Asking, Reading
from store import InputError
from store.options import fixed, option

if TYPE_CHECKING:
    import pandas as pd

    from sbtrace import Model
    from sbtrace.recording.recipe import Recipe

SHOWN_FIELDS = ["system", "messages", "text", "options", "answer", "prefill", "response"]
SHOWN_FIELDS += ["tools", "response_reasoning", "response_calls"]
SHOWN_CHARACTERS = 2000


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptsCommand(Command, Asking):
    """Show how prompts are read: each column's role, the counts and the first prompts.

    No weights are loaded.
    """

    sources: Any = option((), "Anything that `prompts=` takes.", positional=True, several=True)
    model: Any = option(
        None,
        "Show the prompts as this model will see them, under their conditions and in its template.",
    )
    # The prompts are only shown, so nothing can mislead.
    allow_trained_questions: bool = fixed(True)
    allow_other_replies: bool = fixed(True)
    allow_dropped_text: bool = fixed(True)
    adapter: Any = option(
        None, "With `model=`, a PEFT adapter's folder or Hub id. A lock has conditions of its own."
    )
    show: int = option(3, "How many prompts to show.", least=0)

    def plan(self) -> Callable[[], Any]:
        if not self.model and (self.conditions or self.raw or self.think or self.adapter):
            raise InputError(
                "`conditions=`, `raw=True`, `think=True` and `adapter=` concern a model. Add "
                "`model=`."
            )
        return self._described

    def _described(self) -> dict[str, Any]:
        from sbtrace.prompts import join_readings, read_sources

        readings = read_sources(sources_of(self), **self.as_keywords(Reading))
        table = join_readings(readings, self.limit, self.seed)
        summary: dict[str, Any] = {
            "sources": [
                {"name": r.name, "prompts": len(r.rows), "roles": r.roles, "unused": r.unused}
                | {"wrongly_rejected": r.wrongly_rejected}
                for r in readings
            ],
            "counts": _counts(table),
            "first": _as_read(table[: self.show]),
        }
        if not self.model:
            return summary

        from sbtrace import load
        from sbtrace.recording.recipe import Recipe

        # The prompts have been read already, and a file of conditions needs only the encoding.
        read = Reading(encoding=self.encoding).as_keywords(prompts=table, limit=None)
        model = load(self.model, adapter=self.adapter, allow_other_base=True)  # It is not run.
        return summary | _as_seen(Recipe(**self.as_keywords(Asking, **read)), model, self)

    def shown(self, result: Any) -> str:
        return "\n".join(_lines(result))


def _counts(table: "pd.DataFrame") -> dict[str, Any]:
    def tally(values: "pd.Series") -> dict[str, int]:
        return {str(value): int(n) for value, n in values.value_counts().sort_index().items()}

    counts = {"prompts": len(table), "items": int(table["item_id"].nunique())}
    tallies = {name: tally(table[name]) for name in ("label", "set", "condition") if name in table}
    if "options" in table:
        tallies["answer"] = tally(table["answer"][table["options"].notna()])
    return counts | tallies


def _as_read(table: "pd.DataFrame") -> list[dict[str, Any]]:
    return [
        {"origin": origin, "label": row["label"]}
        | {name: row[name] for name in SHOWN_FIELDS if row.get(name)}
        for origin, row in zip(table.index, table.to_dict("records"), strict=True)
    ]


def _as_seen(recipe: "Recipe", model: "Model", command: PromptsCommand) -> dict[str, Any]:
    """Word and render the prompts as a run does, which also refuses what a run would refuse."""
    from sbtrace.asking.render import Renderer
    from sbtrace.recording.plan import make_plan, rows_of

    name, show = str(command.model), command.show
    plan = make_plan(model, recipe.worded(model)[0], recipe)
    first = _as_read(plan.table[:show])
    render = Renderer(model.tokenizer, raw=plan.raw, think=plan.think)
    parts: Counter[str] = Counter()
    for number, (_, row) in enumerate(rows_of(plan.table)):
        prompt = plan.prompts[number].rendered()
        try:
            parts.update(render.labelled(row, prompt, prompt.response).parts)
        except InputError:  # Such a prompt can still be read at the usual positions.
            parts["unknown"] += len(prompt.ids) + len(prompt.response)
        if number < show:
            first[number] |= {"condition": row.get("condition", ""), "rendered": prompt.text}
            first[number]["n_tokens"] = len(prompt.ids)
            first[number]["rendered_reply"] = model.tokenizer.decode(prompt.response)
    sizes = {"prompts": len(plan.table), "tokens": int(plan.lengths.sum())}
    sizes["longest"] = int(plan.lengths.max())
    notes = {key: value for key, value in plan.notes.items() if key != "allowed"}
    return {"first": first, "model": {"name": name, **sizes, "parts": dict(parts), **notes}}


def _lines(summary: dict[str, Any]) -> list[str]:
    lines = []
    for source in summary["sources"]:
        lines.append(f"{source['name']}: {source['prompts']:,} prompts")
        roles = source["roles"] | dict.fromkeys(source["unused"], "(unused)")
        width = max(map(len, roles), default=0)
        lines += [f"  {column:{width}}  ->  {role}" for column, role in roles.items()]
    counts = summary["counts"]
    lines += ["", f"In all: {counts['prompts']:,} prompts in {counts['items']:,} items"]
    for name, tally in counts.items():
        if isinstance(tally, dict):
            shown = {"none" if key in ("", "-1") else key: n for key, n in tally.items()}
            lines.append(f"  {name}: " + ", ".join(f"{key} ({n:,})" for key, n in shown.items()))
    if sizes := summary.get("model"):
        lines.append(
            f"{sizes['name']} gets {sizes['prompts']:,} prompts of {sizes['tokens']:,} tokens in "
            f"all. The longest has {sizes['longest']:,}."
        )
        by_part = ", ".join(f"{part} ({n:,})" for part, n in sizes["parts"].items())
        lines.append(f"  tokens by part, with any given replies: {by_part}")
    for prompt in summary["first"]:
        lines += ["", prompt["origin"], *_prompt_lines(prompt)]
    return lines


def _prompt_lines(prompt: dict[str, Any]) -> list[str]:
    from store.transcript import Transcript

    parts: list[tuple[str, Any]] = [("label", str(prompt["label"]))] if prompt["label"] >= 0 else []
    if "rendered" in prompt:
        parts += [(name, prompt.get(name)) for name in ("condition", "rendered")]
        reply = prompt["rendered_reply"]
    else:
        transcript = Transcript.from_row({"text": "", **prompt})
        parts += [("tools", ", ".join(tool["function"]["name"] for tool in transcript.tools))]
        parts += [(turn.role, turn.words()) for turn in transcript.turns]
        if transcript.turns[-1].role == "user":
            parts[-1] = "text", parts[-1][1]
        reply = transcript.reply.words() if transcript.reply else ""
        parts += [(chr(ord("A") + n), text) for n, text in enumerate(prompt.get("options", []))]
        parts += [("prefill", prompt.get("prefill"))]
    parts += [("response", reply), ("answer", prompt.get("answer"))]
    indent = "\n" + " " * 13
    return [f"  {name:11}" + _short(text).replace("\n", indent) for name, text in parts if text]


def _short(text: str) -> str:
    if (extra := len(text) - SHOWN_CHARACTERS) <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} [{extra:,} more characters] {text[-half:]}"


if __name__ == "__main__":
    from jobs.cli import run

    run("prompts")
