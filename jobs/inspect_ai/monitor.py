"""Score single samples of an evaluation, by the same steps as `sbtrace score` takes on its log."""

import logging
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

import sbtrace
from analysis.probes import detectors, token_scores
from jobs.inspect_ai import sharing
from jobs.inspect_ai.batching import Batcher
from jobs.inspect_ai.explaining import explained
from jobs.inspect_ai.notices import collected, without_flags
from jobs.inspect_ai.samples import Log
from jobs.inspect_ai.settings import Settings
from sbtrace.loading.placement import Options
from sbtrace.model import Model
from sbtrace.prompts import join_readings
from sbtrace.prompts.logs import read_log
from sbtrace.prompts.logs.inspect import PROBE_MARK
from sbtrace.prompts.read_options import ReadOptions
from sbtrace.prompts.records import Record, Source
from sbtrace.prompts.rows import read_rows
from sbtrace.recording.blocks import Runner
from sbtrace.recording.extraction import record_cube, warn_of_mismatches
from sbtrace.recording.plan import make_plan
from sbtrace.recording.recipe import Recipe
from sbtrace.recording.wanted import Wanted
from store import InputError, TokenProbe
from store.detectors import digest_of
from store.table import among
from store.transcript import given_reply, stored_turns

log = logging.getLogger("sbtrace")

# Several probes of one model use one copy of its weights, for as long as any of them is in use.
_models: WeakValueDictionary[tuple[Any, ...], Model] = WeakValueDictionary()


class Finding(NamedTuple):
    """What a probe makes of one sample. The logit is None if the sample could not be read."""

    logit: float | None
    explanation: str
    metadata: dict[str, Any]


class _Request(NamedTuple):
    as_log: Callable[[], Log]
    evaluated: Any  # Inspect's model, if its weights may be used


class Monitor:
    """A probe with its model. Making one checks that they fit, and loads no weights."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.probe = detectors.prepared(
            settings.detector,
            layer=settings.layer,
            alignment=settings.alignment,
            parts=settings.parts,
        )
        # Compiling pays only over a long run, and would be repeated for each batch's shapes.
        found = sbtrace.load(settings.model, **settings.loading, compile=False)
        identity = (found.source, found.revision, found.options, found.adapter_identity)
        self.model = _models.setdefault(identity, found)
        self.runner = Runner(batch_tokens=settings.batch_tokens, quiet=True)
        self._said: set[str] = set()
        with collected():  # Its warnings come with the scores, once the dtype is settled.
            Wanted.of(self._recipe(), self.model, raw=settings.raw)
        self._chosen: tuple[Any, Model] = None, self.model
        self._batcher = Batcher(self._score_all)

    def __reduce__(self) -> tuple[Any, ...]:
        """Scout sends a scanner to its processes. Each gets the arguments, and finds the rest."""
        return Monitor, (self.settings,)

    async def score(self, as_log: Callable[[], Log], evaluated: Any = None) -> Finding:
        """Score one sample, in a batch with those that arrive with it.

        Args:
            as_log: Gives a log of just that sample. It is called off the event loop.
            evaluated: Inspect's model, whose weights are used if they are this model's.
        """
        can_share = self.settings.share and evaluated and sharing.holder_of(evaluated) is not None
        return await self._batcher(_Request(as_log, evaluated if can_share else None))

    def _score_all(self, requests: list[_Request]) -> list[Finding | Exception]:
        findings: list[Finding | Exception] = []
        for evaluated, group in groupby(requests, lambda request: request.evaluated):
            model = self._model_beside(evaluated)
            model.net  # noqa: B018 (weights that cannot be loaded are an error, and no sample's fault)
            findings += self._score_on(model, [request.as_log for request in group])
        return findings

    def _model_beside(self, evaluated: Any) -> Model:
        if evaluated is None:
            return self.model
        holder = sharing.holder_of(evaluated)
        if holder is not self._chosen[0]:
            asked = Options(**self.settings.loading)
            if (model := sharing.shared(self.model, asked, evaluated)) is None:
                log.warning(
                    "sbtrace_probe loads its own copy of %s, since Inspect holds another model, or "
                    "holds it with other settings.",
                    self.model.source,
                )
            self._chosen = holder, model or self.model
        return self._chosen[1]

    def _score_on(self, model: Model, logs: list[Callable[[], Log]]) -> list[Finding | Exception]:
        """Check each sample alone, so that a bad one spoils no other, and run the rest together."""
        findings: dict[int, Finding | Exception] = {}
        records, notices = {}, []
        for number, as_log in enumerate(logs):
            with collected(self._said) as own:
                try:
                    records[number] = self._checked(model, as_log())
                except InputError as error:
                    findings[number] = _unscored(str(error))
                except Exception as error:
                    findings[number] = error
            notices.append(own)
        with collected():  # These warnings only repeat the samples' own.
            findings.update(zip(records, self._run(model, list(records.values())), strict=True))
        for number, found in findings.items():
            if isinstance(found, Finding):
                findings[number] = self._completed(found, model, notices[number])
        return [findings[number] for number in range(len(logs))]

    def _checked(self, model: Model, one: Log) -> Record:
        """Read a log of one sample, and refuse it as a run of `sbtrace score` would."""
        source = read_log(Source("The log", [Record("The log", one)]), "")
        if not source.records or not _has_output(source.records[0]):
            raise InputError("The model wrote nothing.")
        (record,) = source.records
        recipe = self._recipe([record])
        make_plan(model, recipe.worded(model)[0], recipe)
        if not isinstance(model, sharing.SharingModel):  # Those are the evaluated weights.
            names = [record.fields.get("evaluated_model", "")]
            warn_of_mismatches(model, xr.Dataset(coords={"evaluated_model": ("prompt", names)}))
        return record

    def _recipe(self, records: list[Record] | None = None) -> Recipe:
        table = None
        if records:
            reading = read_rows(Source("The log", records, kind="log"), ReadOptions())
            table = join_readings([reading], limit=None, seed=0)
        raw, think = self.settings.raw, self.settings.think
        return Recipe(prompts=table, detector=self.probe, raw=raw, think=think)

    def _run(self, model: Model, records: list[Record]) -> list[Finding]:
        if not records:
            return []
        try:
            cube = record_cube(model, self._recipe(records), self.runner)
        except InputError as error:  # One sample overflowed, or was too much for the memory.
            if len(records) == 1:
                return [_unscored(str(error))]
            return [found for record in records for found in self._run(model, [record])]
        return self._findings(cube)

    def _findings(self, cube: xr.Dataset) -> list[Finding]:
        probe, findings = self.probe, []
        logits, seen = detectors.logits_of(probe, cube), among(probe.fitted_on, cube)
        tokens = token_scores.scored(probe, cube)[1] if isinstance(probe, TokenProbe) else None
        for prompt, logit, fitted_on in zip(cube["prompt"].values, logits, seen, strict=True):
            if np.isnan(logit):
                findings.append(_unscored("It has nothing that the probe reads."))
                continue
            if isinstance(probe, TokenProbe):
                assert tokens is not None
                how, facts = explained(probe, tokens.isel(token=tokens["prompt"].values == prompt))
            else:
                how = f"It reads one vector, at {probe.position}, so no passage scores highest."
                facts = {}
            if fitted_on:
                how += "\n\nThe probe was fitted on this prompt, so leave it out of any rate."
            explanation = f"The probe's logit is {logit:.3f}. {how}"
            findings.append(
                Finding(float(logit), explanation, facts | {"fitted_on": bool(fitted_on)})
            )
        return findings

    def _completed(self, found: Finding, model: Model, notices: list[str]) -> Finding:
        """Add what is needed to repeat a score, and the warnings about its sample."""
        facts = found.metadata | {
            "detector": digest_of(self.probe),
            **model.settings,
            "shared_weights": isinstance(model, sharing.SharingModel),
            "notices": notices,
        }
        return Finding(found.logit, "\n\n".join([found.explanation, *notices]), {PROBE_MARK: facts})


def _has_output(record: Record) -> bool:
    turns = stored_turns(record.fields.get("messages"))
    return bool(given_reply(record.fields)) or any(turn.role == "assistant" for turn in turns)


def _unscored(reason: str) -> Finding:
    return Finding(None, f"Not scored. {without_flags(reason)}", {})
