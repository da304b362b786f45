"""Running the trace on an NDIF server, through sleep, restarts and passing failures."""

import hashlib
import json
import logging
import re
from collections.abc import MutableMapping
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

import httpx
import nnsight
import torch
from huggingface_hub import constants
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError

from sbtrace.engine import trace
from sbtrace.loading import checkpoint
from store import InputError

if TYPE_CHECKING:
    from sbtrace.model import Model

log = logging.getLogger("sbtrace")

# After a break, a job that still seems to be under way may have died with its server. A copy is
# sent once this many seconds have passed, and whichever ends first counts.
PATIENCE = 30.0

_PASSING = re.compile(
    r"ActorDied|ActorUnavailable|RayActorError|evicted|preempted|Error submitting request",
    re.IGNORECASE,
)


def weightless(model: "Model") -> Any:
    nnsight.register(trace)  # The server does not have sbtrace, so the trace travels as source.
    with checkpoint.explained(model.source):
        return nnsight.TransformersModel(
            model.source,
            task="text-generation",
            revision=model.options.revision,
            tokenizer=model.tokenizer,  # Without it, a model that has no weights fails to build.
            attn_implementation=model.attention,
            peft=model.adapter,
        )


def run(model: "Model", jobs: list[trace.Job], notes: MutableMapping[str, str]) -> list[trace.Job]:
    """All the jobs in one request. Its id goes in `notes`, where a later run will look for it."""
    request = _Request(model, jobs, notes)
    deadline, pause, trouble = monotonic() + model.options.deadline, 0.25, "It was not done."
    while monotonic() < deadline:
        try:
            if (results := request.advance()) is not None:
                return results
            pause, trouble = min(1.3 * pause, 5.0), "It was not done."
        except (RemoteError, httpx.HTTPError, OSError) as error:
            trouble = _cause(error)
            if not _passes(error):
                raise _lasting(error, trouble) from None
            request.doubt()
            pause = min(2 * max(pause, 0.5), 60.0)
            log.warning("The server failed (%s). Trying again in %.0f s.", trouble, pause)
        sleep(max(0.0, min(pause, deadline - monotonic())))
    raise InputError(
        f"NDIF gave no result in {model.options.deadline:g} s. {trouble} Finished blocks and this "
        "job's id are kept: run the same command again, or raise --deadline."
    )


class _Request:
    """One piece of work, and the copies of it that the server may have."""

    def __init__(
        self, model: "Model", jobs: list[trace.Job], notes: MutableMapping[str, str]
    ) -> None:
        self.model, self.jobs, self.notes = model, jobs, notes
        self.model_key = _model_key(model)
        content = [nnsight.CONFIG.API.HOST, self.model_key, model.adapter_identity, jobs]
        self.key = hashlib.sha256(
            json.dumps(content, default=torch.Tensor.tolist).encode()
        ).hexdigest()
        self.ids = notes.get(self.key, "").split()
        self.doubted_since = monotonic() if self.ids else None

    def doubt(self) -> None:
        self.doubted_since = monotonic()

    def advance(self) -> list[trace.Job] | None:
        """Send the work if no copy can be counted on, and return its results if one has ended."""
        known = False
        for job_id in list(self.ids):
            backend = self._backend(job_id)
            try:
                saved = backend.poll()
            except (RemoteError, httpx.HTTPStatusError) as error:
                # The job failed, or the link to its result has expired.
                if isinstance(error, RemoteError) or backend.status is not None:
                    self._keep([other for other in self.ids if other != job_id])
                    if not isinstance(error, RemoteError):
                        continue
                raise
            if saved is not None:
                return saved["results"]
            known |= backend.status is not None
        # An id that the server has never heard of polls just like one that is waiting.
        if not known and self.doubted_since is None:
            self.doubt()
        overdue = self.doubted_since is not None and monotonic() > self.doubted_since + PATIENCE
        if overdue or not self.ids:
            backend = self._backend(None)
            trace.submit(self.model.net, self.model.anatomy, self.jobs, backend)
            self._keep([*self.ids[-2:], backend.job_id])
            self.doubted_since = None
        return None

    def _keep(self, ids: list[str]) -> None:
        self.ids, self.notes[self.key] = ids, " ".join(ids)

    def _backend(self, job_id: str | None) -> RemoteBackend:
        env = self.model.net._remoteable_get_env()
        try:
            backend = RemoteBackend(self.model_key, env=env, blocking=False, job_id=job_id)
        except ValueError as error:
            raise InputError(f"{error}. Check NDIF_HOST.") from None
        backend.api_key = backend.api_key.strip()
        backend.display.enabled = backend.verbose = False  # It would print, the key included.
        return backend


def _model_key(model: "Model") -> str:
    """nnsight asks the Hub how the name is spelled. Offline, it is taken as it was given."""
    if constants.HF_HUB_OFFLINE:
        nnsight.modeling.huggingface._ID_CACHE.setdefault(model.source, model.source)
    with checkpoint.explained(model.source):
        return model.net.to_model_key()


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return None if response is None else response.status_code


def _passes(error: BaseException) -> bool:
    """nnsight raises one class for nearly everything, so a job's failure is told by its text."""
    if (status := _status(error)) is not None:
        return status >= 500 or status in (408, 429)
    if isinstance(error.__cause__, httpx.LocalProtocolError):  # such as a key with a line break
        return False
    if isinstance(error, RemoteError) and not isinstance(error.__cause__, httpx.HTTPError):
        return bool(_PASSING.search(_cause(error)))
    return True


def _cause(error: BaseException) -> str:
    """The error's last line. The server repeats a malformed key, so that is taken out."""
    text, key = str(error).strip() or type(error).__name__, nnsight.CONFIG.API.APIKEY
    for secret in {key, key.strip(), repr(key)[1:-1]} - {""} if key else ():
        text = text.replace(secret, "[the key]")
    return text.splitlines()[-1][:400]


def _lasting(error: BaseException, cause: str) -> Exception:
    if "out of memory" in cause.lower():
        return MemoryError(cause)  # The caller halves its batches.
    if _status(error) in (400, 401, 403):
        remedy = "Check NDIF_API_KEY: it must hold a valid key that may use this model."
    elif re.search("time ?out|timed out", cause, re.IGNORECASE):
        remedy = "The job took too long there: ask for fewer runs, samples or new tokens."
    else:
        remedy = "Check that NDIF serves this model, and can read any adapter."
    return InputError(f"NDIF refused or failed the job: {cause} {remedy} Finished blocks are kept.")
