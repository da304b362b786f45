"""Find a checkpoint and identify its exact version, without loading its weights."""

import difflib
import hashlib
import importlib.util
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download

from store import InputError

log = logging.getLogger("sbtrace")

SHORT_NAMES = {
    "gemma-2-9b": "google/gemma-2-9b-it",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B-Instruct",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "qwen2.5-0.5b": "Qwen/Qwen2.5-0.5B-Instruct",
    "qwen3-8b": "Qwen/Qwen3-8B",
    "mistral-7b": "mistralai/Mistral-7B-Instruct-v0.3",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
}


def resolve(name: str) -> str:
    """Turn a short name, a Hub id or a path into a Hub id or a folder's absolute path."""
    if name.lower() in SHORT_NAMES:
        return SHORT_NAMES[name.lower()]
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise InputError(f"There is no model folder at {name}. Give the folder with config.json.")
    return name


def revision_of(source: str, revision: str | None, config: str = "config.json") -> str:
    """Return the Hub commit that `revision` names, or a digest of a folder's model files."""
    folder = Path(source)
    if not folder.is_dir():
        with explained(source):
            return Path(hf_hub_download(source, config, revision=revision)).parent.name
    if revision:
        raise InputError(f"--revision applies to Hub models, and {source} is a folder. Drop it.")
    if not (folder / config).is_file():
        raise InputError(f"{source} has no {config}. Give the folder that holds it.")
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".jinja", ".model") or path.name.endswith(
            ("config.json", "tokenizer.json")
        ):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:40]}"


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError('Adapters need peft. Run: pip install "peft<0.23"')


def adapter_identity(adapter: str, source: str) -> str:
    """Check that this is a PEFT adapter that needs no pickle, and return "NAME@REVISION"."""
    require_peft()
    revision = revision_of(adapter, None, "adapter_config.json")
    if not adapter_file(adapter, "adapter_model.safetensors"):
        raise InputError(f"{adapter} has no adapter_model.safetensors. Save it in that format.")
    base = json.loads(Path(str(adapter_file(adapter, "adapter_config.json"))).read_bytes())
    trained_on = base.get("base_model_name_or_path") or source
    if Path(trained_on).name.lower() != Path(source).name.lower():
        log.warning("%s was trained on %s, and is put on %s.", adapter, trained_on, source)
    return f"{adapter}@{revision}"


def adapter_file(adapter: str, name: str) -> Path | None:
    """Return one of an adapter's files, from its folder or the Hub, or None if it lacks it."""
    if Path(adapter).is_dir():
        return Path(adapter, name) if Path(adapter, name).is_file() else None
    with explained(adapter):
        try:
            return Path(hf_hub_download(adapter, name))
        except hub.EntryNotFoundError:
            return None


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turn a failure to fetch or read a checkpoint into a message that says what to do."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(_advice(source, error)) from error


def _advice(source: str, error: BaseException) -> str:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    close = difflib.get_close_matches(source.lower(), SHORT_NAMES, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Short names: {', '.join(SHORT_NAMES)}."
    if caused_by(hub.GatedRepoError):
        return (
            f"{source} is gated. Accept its licence at https://huggingface.co/{source}, "
            f"then {log_in}."
        )
    if caused_by(hub.RevisionNotFoundError):
        return f"{source} has no such --revision. Give a branch, tag or commit of it."
    if caused_by(hub.RepositoryNotFoundError, hub.HFValidationError):
        return f"No folder or Hub model is named {source}. {hint} If it is private, {log_in}."
    if caused_by(hub.LocalEntryNotFoundError, hub.HfHubHTTPError):
        return (
            f"{source} is not on this machine, and the Hub did not hand it over. Check the name "
            f"and the network; for a gated or private model, {log_in}. {hint}"
        )
    if "trust_remote_code" in str(error):
        return f"{source} brings its own code, which sbtrace does not run. Choose another model."
    if "dispatched on the CPU or the disk" in str(error):
        return f"Quantized, {source} cannot be offloaded. Drop --quantize, or raise --max-memory."
    reason = str(error).strip().partition("\n")[0]
    return (
        f"{source} cannot be loaded: {reason} sbtrace needs a causal language model with "
        "safetensors weights and a tokenizer."
    )
