"""Read and mark the replies that logs or tables hold, without any model."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import pandas as pd
import xarray as xr

from sbtrace.asking.graders import BuiltInGrader, Grader, ToGrade, as_grader
from sbtrace.asking.thinking import has_verdict
from sbtrace.options import Asking, Reading
from sbtrace.prompts import join_readings, read_sources
from sbtrace.prompts.cells import is_long
from sbtrace.prompts.logs.harness import FILE_NAME
from sbtrace.prompts.logs.samples import FIRST_SCORE
from sbtrace.prompts.replies import final_key, logged_choice, second_opinion
from sbtrace.prompts.rows import ParsedSource, Row
from store import InputError
from store.columns import coordinates
from store.grading import Grade
from store.grading.rows import with_prefill
from store.transcript import given_reply

log = logging.getLogger("sbtrace")

Fields = Mapping[Any, Any]

_MODELS = ("model", "model_id", "model_name")
_FEWEST_ACCEPTED, _MOST_ACCEPTED = 5, 100  # replies on which the rules are tried
_ENOUGH_CONFIRMED = 0.5


def has_reply(row: Fields) -> bool:
    return given_reply(row) is not None or has_verdict(row)


def read_runs(options: Asking) -> tuple[pd.DataFrame, dict[str, int]]:
    """Read the prompts, with each run of an evaluation as a `condition`.

    Returns:
        The table, and how many samples each run has that ended without a reply. If no source holds
        replies, the table is that of the questions, and there are no runs.
    """
    sources = read_sources(options.prompts or (), FIRST_SCORE, **options.as_keywords(Reading))
    replied = [one for one in sources if any(has_reply(row.fields) for row in one.rows)]
    for source in sources if replied else ():
        if not any(source is one for one in replied):
            log.warning("%s holds no replies, and is passed over.", source.name)
    left_out: Counter[str] = Counter()
    for source, rows, name in _runs(replied):
        left_out[name] += len(source.left_out)
        for row in rows:
            row.fields["condition"] = name
    table = join_readings(replied or sources, options.limit, options.seed)
    kept = len(table) / sum(len(one.rows) for one in replied or sources)
    return table, {name: round(kept * count) for name, count in left_out.items()}


def _runs(sources: list[ParsedSource]) -> list[tuple[ParsedSource, list[Row], str]]:
    """Name each source's rows by their condition, or by their file where that will not do.

    Files that have the same condition and the same questions are those of different models.
    """
    parts: list[tuple[ParsedSource, list[Row], str]] = []
    asked: dict[str, set[str]] = {}
    shared = set()
    for source in sources:
        for condition, rows in _by_condition(source).items():
            parts.append((source, rows, condition))
            items = {row.fields["item_id"] or row.content for row in rows}
            if items & asked.setdefault(condition, set()) and not source.condition:
                shared.add(condition)
            asked[condition] |= items
    files = Counter(FILE_NAME.sub("*", source.name) for source in sources)

    def name(source: ParsedSource, condition: str) -> str:
        if condition and condition not in shared:
            return condition
        run = FILE_NAME.sub("*", source.name)
        is_mixed = sum(one is source for one, _, _ in parts) > 1
        return (run if files[run] > 1 else source.name) + f" ({condition})" * is_mixed

    return [(source, rows, name(source, condition)) for source, rows, condition in parts]


def _by_condition(source: ParsedSource) -> dict[str, list[Row]]:
    """Group a source's rows by their condition, and by their model if it has several."""
    names = ["condition"]
    names += [n for n in _MODELS if len({str(row.fields.get(n)) for row in source.rows}) > 1][:1]
    groups: dict[str, list[Row]] = {}
    for row in source.rows:
        name = ", ".join(str(row.fields[name]) for name in names if row.fields.get(name))
        groups.setdefault(name, []).append(row)
    return groups


def replies_cube(table: pd.DataFrame, left_out: Mapping[str, int], grader: Any) -> xr.Dataset:
    """Return the marked replies of `read_runs`, as a cube without activations."""
    if not left_out:
        raise InputError(
            "The prompts hold no replies. Give `model=` to have them answered, or name the column "
            'that holds them with `columns="response=COLUMN"`.'
        )
    table, reader = table[table["set"] == "contrast"], as_grader(grader)
    marks = marks_of(table, reader)
    if not marks["judged"].any():
        raise InputError(
            "Nothing says which replies are right. Name a column of correct answers with "
            '`columns="answer=COLUMN"`, or one of verdicts with `columns="correct=COLUMN"`.'
        )
    own = table.drop(columns=list(marks), errors="ignore")
    coords = coordinates(own, ["prompt", *marks])
    coords |= {name: xr.Variable("prompt", values.to_numpy()) for name, values in marks.items()}
    attrs = {"decoding": "none", "grader": reader.identity, "own_conditions": list(left_out)}
    return xr.Dataset(coords=coords, attrs=attrs | {"left_out": dict(left_out)})


def marks_of(table: pd.DataFrame, grader: Grader) -> pd.DataFrame:
    """Mark each given reply. An evaluation's verdict stands, and the grader's is set beside it.

    Returns:
        `choice`, `correct`, `answered`, `finished`, `judged` and `graded`, as a cube has them. The
        evaluation's `score` may give partial credit. `regraded` is 1 also where the grader accepts
        a reply that got no credit, and `checked` says whether the grader suits the task.
    """
    grader.prepare()
    numbered = table.assign(origin=table.index).reset_index(drop=True)
    runs = numbered.groupby(table.get("condition", pd.Series("", table.index)).to_numpy())
    marks = pd.concat(_marks_of_run(own, grader) for _, own in runs).sort_index()
    marks["finished"] = [one is not False for one in table.get("finished", [True] * len(table))]
    return marks.astype({"choice": object, "regraded": float, "score": float})


def _marks_of_run(table: pd.DataFrame, grader: Grader) -> pd.DataFrame:
    rows = table.to_dict("records")
    if any(map(has_verdict, rows)):
        return pd.DataFrame(_beside_verdicts(rows, grader), table.index).assign(graded=False)
    keyed = [bool(row.get("answer")) for row in rows]
    grades = iter(grader.grade_all([_to_grade(row) for row in compress(rows, keyed)], {}))
    found = [(next(grades) if has_key else Grade("", None)).marks() for has_key in keyed]
    marks = pd.DataFrame(found, table.index).assign(judged=keyed, graded=keyed, checked=keyed)
    return marks.assign(score=marks["correct"], regraded=marks["correct"])


def _beside_verdicts(rows: list[Any], grader: Grader) -> Iterator[dict[str, Any]]:
    rejected = [row for row in rows if row["correct"] is False]
    if isinstance(grader, BuiltInGrader):
        opinions, fits = _by_the_rules(rejected, [row for row in rows if row["correct"] is True])
    else:
        grades = grader.grade_all(list(map(_to_grade, rejected)), {})
        opinions, fits = [grade.correct for grade in grades], True
    remaining = iter(opinions)
    for row in rows:
        opinion = next(remaining) if row["correct"] is False else row["correct"]
        # A table's own column `score` may mean anything.
        is_logged = has_verdict(row) and isinstance(row.get("logged_settings"), dict)
        score = row.get("score", row["correct"]) if is_logged else row["correct"] is True
        yield {
            "choice": logged_choice(row) if has_verdict(row) else "",
            "correct": row["correct"] is True,
            "answered": opinion is not None or score > 0,
            "judged": has_verdict(row),
            "score": score,
            "regraded": score == 1 or (score == 0 and bool(opinion)),
            "checked": fits,
        }


def _by_the_rules(rejected: list[Any], accepted: list[Any]) -> tuple[list[bool | None], bool]:
    """Return the rules' verdicts on the rejected replies, and whether the rules suit the task.

    They do not where a scorer runs code or checks a format, which shows on the replies that it
    accepted. Nor do they overrule a scorer if they would take away as many points as they give.
    """
    whole = [row for row in accepted if row.get("finished") is not False]
    tried = [second_opinion(row) for row in whole[:: len(whole) // _MOST_ACCEPTED + 1]]
    keys = [row.get("answer") for row in [*rejected, *accepted]]
    opinions = list(map(second_opinion, rejected))
    gives, takes = opinions.count(True), tried.count(False) / (len(tried) or 1) * len(whole)
    if len(tried) >= _FEWEST_ACCEPTED:
        fits = tried.count(True) >= _ENOUGH_CONFIRMED * len(tried) or gives > len(whole)
    else:
        fits = 2 * sum(map(is_long, keys)) <= len(keys)
    if not (fits := fits and any(keys)):  # The rules can still tell a refusal from an attempt.
        opinions = [second_opinion({**row, "answer": ""}) for row in rejected]
    overrules = fits and gives > takes
    return [opinion and overrules for opinion in opinions], fits


def _to_grade(row: Fields) -> ToGrade:
    asked = {"question": row["text"], **row, "answer": final_key(row)}
    reply = with_prefill(row, row.get("response") or "")
    return ToGrade(row["origin"], asked, reply, row.get("finished") is not False)
