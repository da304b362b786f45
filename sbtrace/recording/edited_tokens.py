"""Work out which tokens of each prompt an edit changes, and where a patch copies them from."""

from collections.abc import Iterable
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np

from sbtrace.asking.render import Renderer
from sbtrace.engine.edit_targets import EditTargets, PatchSource, PatchSpec, Selection
from sbtrace.engine.edits import Patch, selection_name
from sbtrace.recording.plan import Plan, rows_of, tokens_in
from store import InputError
from store.axes import parse_layers, parse_site, split
from store.transcript import ASSISTANT_PARTS

Pairs = tuple[tuple[int, int], ...]

_SHORTEST_MATCH = 8  # tokens in a row; two different instructions share a few by coincidence


def with_targets(plan: Plan) -> Plan:
    """Return the plan with each prompt's `EditTargets` under its edits."""
    edits = plan.edits
    if all(edit.tokens is None for edit in edits):
        return plan
    finder = TargetFinder(plan)
    edit_targets = finder.selecting(
        e.tokens for e in edits if e.tokens and not isinstance(e, Patch)
    )
    copies: list[list[PatchSpec]] = [[] for _ in edit_targets]
    for patch in (edit for edit in edits if isinstance(edit, Patch)):
        site, layers = parse_site(patch.site), parse_layers(patch.layer, plan.model.depth)
        for row, origin in finder.sources(patch.source).items():
            pairs = finder.pairs(row, origin, patch.tokens)
            source = PatchSource(finder.ids(origin), edit_targets[origin])
            copies[row] += [PatchSpec(site, layer, pairs, source) for layer in layers]
    patched = (
        replace(targets, patches=tuple(own))
        for targets, own in zip(edit_targets, copies, strict=True)
    )
    return replace(plan, edit_targets=list(patched))


class TargetFinder:
    """Finds tokens in the prompts of a plan, which are named by their numbers in it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names, self.rows = zip(*rows_of(plan.table), strict=True)
        self._render = Renderer(plan.model.tokenizer, raw=plan.raw, think=plan.think)
        if any(kind.forced for kind in plan.kinds):
            raise InputError(
                "An edit of chosen tokens cannot apply to forced rows. Drop `forced=True`."
            )

    def ids(self, row: int) -> tuple[int, ...]:
        """Return a prompt's tokens, with those of a given reply if the model reads that."""
        prompt = self.plan.prompts[row].rendered()
        return (*prompt.ids, *(prompt.response if self.plan.reads_response else ()))

    def tokens(self, row: int, spec: str) -> list[int]:
        """Return those of `ids` that an edit's `tokens` names."""
        words, prompt = split(selection_name(spec)), self.plan.prompts[row].rendered()
        found = {len(prompt.ids) - 1} if "last" in words else set()
        if words != ["last"]:
            reply = self.ids(row)[len(prompt.ids) :]
            found.update(tokens_in(words, self._render.labelled(self.rows[row], prompt, reply)))
        return sorted(found)

    def selecting(self, specs: Iterable[str]) -> list[EditTargets]:
        """Return each prompt's targets under edits with these values of `tokens`."""
        selections = [self._selections(name) for name in dict.fromkeys(map(selection_name, specs))]
        return [EditTargets(tuple(one[row] for one in selections)) for row in range(len(self.rows))]

    def _selections(self, name: str) -> list[Selection]:
        """Every token that the model generates counts as its `answer`."""
        plan, own = self.plan, set(split(name)) & set(ASSISTANT_PARTS)
        if plan.think and plan.writes_replies and 0 < len(own) < len(ASSISTANT_PARTS):
            raise InputError(
                "While the model writes, its reasoning cannot yet be told from its answer. With "
                "`think=True`, give `at='assistant'`."
            )
        found = []
        for row, (length, writes) in enumerate(zip(plan.lengths, plan.generated, strict=True)):
            replies_from = int(length) if writes and "answer" in own else None
            found.append(Selection(name, tuple(self.tokens(row, name)), replies_from))
        if not any(one.tokens or one.replies_from for one in found):
            raise InputError(
                f"No prompt has a token of {name}, so nothing is edited. Change `at=`."
            )
        return found

    def sources(self, condition: str) -> dict[int, int]:
        """Map each question's prompts under other conditions to its prompt under this one."""
        table = self.plan.table.reset_index(drop=True).reindex(
            columns=["set", "condition", "item_id", "variant"], fill_value=""
        )
        table = table[table["set"] == "contrast"]
        # A question that stands several times under each condition is paired in order.
        repeat = table.groupby(["condition", "item_id", "variant"], dropna=False).cumcount()
        keys = zip(table["item_id"], table["variant"], repeat, strict=True)
        question = dict(zip(table.index, keys, strict=True))
        is_source = table["condition"] == condition
        known = {question[row]: row for row in table.index[is_source]}
        if is_source.all():
            raise InputError(f"A patch needs another condition than {condition!r}. Add one.")
        for row in table.index[~is_source]:
            if question[row] not in known:
                raise InputError(
                    f"{self.names[row]}: it is not also asked under {condition!r}, so there is "
                    "nothing to patch it from. Add that condition, or take the question out."
                )
        return {row: known[question[row]] for row in table.index[~is_source]}

    def pairs(self, row: int, origin: int, spec: str) -> Pairs:
        """Pair the chosen passages that two prompts both have. The last tokens always pair up.

        Tokens before the first difference are left out, since their activations are equal anyway.
        """
        ids = self.ids(row), self.ids(origin)
        ours, theirs = self.tokens(row, spec), self.tokens(origin, spec)
        matcher = SequenceMatcher(
            None, [ids[0][i] for i in ours], [ids[1][i] for i in theirs], autojunk=False
        )
        pairs = {
            ours[a + step]: theirs[b + step]
            for a, b, size in matcher.get_matching_blocks()
            if size >= min(_SHORTEST_MATCH, len(ours), len(theirs))
            for step in range(size)
        }
        if "last" in split(spec):
            pairs[int(self.plan.lengths[row]) - 1] = int(self.plan.lengths[origin]) - 1
        shortest = min(map(len, ids))
        alike = int(np.cumprod(np.equal(ids[0][:shortest], ids[1][:shortest])).sum())
        kept = tuple(sorted(pair for pair in pairs.items() if max(pair) >= alike))
        if not kept:
            raise InputError(
                f"{self.names[row]}: it shares no passage of {spec} with the prompt that it is "
                "patched from, after the point where the two differ. Give `at='last'`. To patch "
                "the question itself, use conditions that differ only before it."
            )
        return kept
