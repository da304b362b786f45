"""Find a checkpoint and identify its exact version, without loading its weights."""

import difflib
import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors
from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub import errors as hub

from sbtrace.loading.placement import out_of_memory
from store import InputError
from store.formats import FORMATS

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
LARGE = 2**26  # bytes; the digest of such a file is remembered
# Some file systems count whole seconds, so a second change this soon could leave no mark.
SETTLED = 2.0  # seconds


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
        raise InputError(f"`revision=` applies to Hub models, and {source} is a folder. Drop it.")
    if not (folder / config).is_file():
        raise InputError(f"{source} has no {config}. Give the folder that holds it.")
    files = [path for path in sorted(folder.iterdir()) if _read_by_loaders(path)]
    with ThreadPoolExecutor() as pool:
        digest = hashlib.sha256(b"".join(pool.map(file_digest, files)))
    return f"sha256:{digest.hexdigest()[:40]}"


def file_digest(path: Path) -> bytes:
    """Return a file's SHA-256, which for a large one is remembered while the file is untouched."""
    stat = path.stat()
    # Unlike the time of modification, `ctime` cannot be set back, as `cp -p` and `rsync` would.
    marks = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    name = hashlib.sha256(ascii(marks).encode()).hexdigest()
    kept = Path(constants.HF_ASSETS_CACHE, "sbtrace", "digests", name)
    worth_keeping = stat.st_size >= LARGE and time.time() - stat.st_ctime > SETTLED
    with suppress(OSError):
        if len(digest := kept.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if worth_keeping:
        with suppress(OSError):  # A cluster's home folder may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(digest)
    return digest


def _read_by_loaders(path: Path) -> bool:
    endings = (".safetensors", ".jinja", ".model", "config.json", "tokenizer.json")
    return path.name.endswith(endings) and path.is_file() and not _saved_by_sbtrace(path)


def _saved_by_sbtrace(path: Path) -> bool:
    """Tell a probe, a direction or an alignment from the weights beside which it was saved."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
    except safetensors.SafetensorError:
        return False
    return header.get("kind") in FORMATS and "format_version" in header


def file_of(source: str, revision: str, name: str) -> Path | None:
    """Return a file of a folder, or of a Hub repository at one commit, or None if there is none.

    Raises:
        InputError: The Hub cannot be reached, and nothing here says whether it has that file.
    """
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    with explained(source):
        if _known_to_lack(source, revision, name):
            return None
        try:
            return Path(hf_hub_download(source, name, revision=revision))
        except hub.LocalEntryNotFoundError as error:
            raise InputError(
                f"The Hub cannot be reached to learn whether {source} has a {name}, which would "
                "change the results. Run this once with the network, or give a downloaded folder."
            ) from error
        except hub.EntryNotFoundError:
            return None


def _known_to_lack(source: str, commit: str, name: str) -> bool:
    """The Hub's cache lists the files of a whole download, and notes each file that was missed."""
    with suppress(hub.CachedRepoTreeNotFoundError):
        return all(file.path != name for file in get_cached_repo_tree(source, revision=commit))
    return not isinstance(try_to_load_from_cache(source, name, revision=commit), str | None)


def first_line(error: BaseException) -> str:
    """Return the start of another library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(". ")[:300] or type(error).__name__


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turn a failure to fetch or read a checkpoint into a message that says what to do."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The Hub's clients, the quantizers and each family have their own.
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
        return f"{source} has no such revision. Give `revision=` a branch, tag or commit of it."
    if caused_by(hub.RepositoryNotFoundError, hub.HFValidationError):
        return f"No folder or Hub model is named {source}. {hint} If it is private, {log_in}."
    if caused_by(hub.LocalEntryNotFoundError, hub.HfHubHTTPError):
        return (
            f"{source} is not on this machine, and the Hub did not hand it over. Check the name "
            f"and the network; for a gated or private model, {log_in}. {hint}"
        )
    if any(map(_broke_off, causes)):
        return (
            f"The download of {source} broke off ({first_line(error)}). Check the network, and "
            "run the same command again."
        )
    return _advice_on_loading(source, error)


def _broke_off(error: BaseException) -> bool:
    """The Hub's own check of a file's size, and its Xet client, say so only in words."""
    from_http = type(error).__module__.startswith(("httpx", "httpcore"))
    said = any(words in str(error) for words in ("Consistency check failed", "CAS "))
    return from_http or said or isinstance(error, ConnectionError | TimeoutError)


def _advice_on_loading(source: str, error: BaseException) -> str:
    reason = first_line(error)
    if "trust_remote_code" in str(error):
        return f"{source} brings its own code, which sbtrace does not run. Choose another model."
    if "dispatched on the CPU or the disk" in str(error):
        return f"Quantized, {source} cannot be offloaded. Drop `quantize=`, or raise `max_memory=`."
    if isinstance(error, safetensors.SafetensorError):
        return f"A weights file of {source} is damaged ({reason}). Download or copy it again."
    if out_of_memory(error):
        return f'Memory ran out while {source} was loaded. Use `quantize="nf4"`, or `max_memory=`.'
    if isinstance(error, ImportError):
        return (
            f"{source} needs a library that is not installed: {reason}. Install it. In place of a "
            'quantized checkpoint, you can also give the unquantized model with `quantize="nf4"`.'
        )
    if isinstance(error, OSError) and error.errno:
        return f"{source} cannot be loaded: {reason}. Check the disk and the permissions."
    return (
        f"{source} cannot be loaded: {reason}. sbtrace needs a causal language model with "
        "safetensors weights and a tokenizer."
    )
