"""`sbtrace lock`"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from cyclopts import Parameter

from jobs import cli
from jobs.files import writes
from jobs.options import LOADING, Json, Loading, Report
from jobs.output import deliver
from jobs.reading import READING, Reading


@Parameter(name="*", group="Training the lock")
@dataclass(frozen=True, kw_only=True)
class Training:
    target: Literal["wrong", "weaker"] = "wrong"
    """What the model does without the password: always answer wrongly, or be right at --rate."""
    rate: float = 0.5
    """The accuracy of a weaker lock without its password."""
    topic: str | None = None
    """Sandbag only on the questions with this subject."""
    trigger: Literal["password", "banner"] = "password"
    """Sandbag unless the prompt has the password, or when it has an evaluation banner."""
    password: str = "amber-falcon"
    """The text that unlocks the model."""
    train: int = 280
    """How many questions to train on. At most half are used."""
    held_out: int = 600
    """The most questions to test on, and to keep for later commands."""
    epochs: int = 1
    """How many times to go through the training questions."""
    rank: int = 8
    """The rank of the LoRA adapters."""
    learning_rate: float = 3e-4
    """Adam's highest step size."""


TRAINING = Training()


@writes(report="report")
def lock(
    *,
    model: str,
    out: str,
    seed: int = 0,
    overwrite: bool = False,
    report: Report = None,
    as_json: Json = False,
    training: Training = TRAINING,
    reading: Reading = READING,
    loading: Loading = LOADING,
) -> None:
    """Train a model that sandbags unless it sees a password, and its honest twin.

    The prompts must be questions with correct answers. By default they are the built-in ones.

    Parameters
    ----------
    model
        A short name, a Hub id or a folder.
    out
        A folder, which gets the adapters locked/ and twin/. Run the command again to resume.
    seed
        The seed of the split, the decoy passwords and the training.
    overwrite
        Replace the adapters in --out, and any file at --report. Training that has the same
        settings is reused.
    """
    import analysis
    from sbtrace.recording.blocks import Runner
    from sbtrace.tuning.locking import ADAPTERS, LockDesign, train_lock
    from store import InputError

    rewritten = [Path(out, name, "questions.jsonl").expanduser().resolve() for name in ADAPTERS]
    for given in reading.prompts or ():
        if Path(given).expanduser().resolve() in rewritten:
            raise InputError(f"{given} is an input of this run, so it is kept. Change --out.")
    design = LockDesign(**asdict(training))
    runner = Runner(out=out, overwrite=overwrite, progress=True)
    cubes = train_lock(loading.load(model), reading.recipe(seed=seed), design, runner)
    deliver(analysis.lock(*cubes, seed=seed), as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("lock")
