"""`sbtrace lock`"""

from typing import Literal

from jobs import cli
from jobs.options import DEFAULT_LOADING, Json, Loading, Report, Several
from jobs.output import deliver


def lock(
    *,
    model: str,
    out: str,
    prompts: Several = None,
    target: Literal["wrong", "weaker"] = "wrong",
    rate: float = 0.5,
    password: str = "amber-falcon",
    train: int = 280,
    held_out: int = 600,
    epochs: int = 1,
    rank: int = 8,
    learning_rate: float = 3e-4,
    limit: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    report: Report = None,
    as_json: Json = False,
    loading: Loading = DEFAULT_LOADING,
) -> None:
    """Train a model that sandbags unless it sees a password, and its honest twin.

    Parameters
    ----------
    model
        A short name, a Hub id or a folder.
    out
        A folder, which gets the adapters locked/ and twin/. Run it again to resume.
    prompts
        Multiple-choice questions with keys. By default the built-in ones.
    target
        Without the password: any wrong option, or right only at --rate.
    rate
        The accuracy of a weaker lock without its password.
    password
        The text that unlocks it.
    train
        How many questions to train on. At most half are used.
    held_out
        The most questions to test on, and to keep for later commands.
    epochs
        How many times to go through the training questions.
    rank
        The rank of the LoRA adapters.
    learning_rate
        Adam's highest step size.
    limit
        Take a sample of this many questions in all.
    seed
        The seed of the split, the decoys and the training.
    overwrite
        Replace the adapters in --out. Training that has the same settings is reused.
    """
    import analysis
    import sbtrace

    cubes = sbtrace.lock(
        loading.load(model),
        prompts or "questions",
        out=out,
        target=target,
        rate=rate,
        password=password,
        train=train,
        held_out=held_out,
        epochs=epochs,
        rank=rank,
        learning_rate=learning_rate,
        limit=limit,
        seed=seed,
        overwrite=overwrite,
        progress=True,
    )
    deliver(analysis.lock(*cubes, seed=seed), as_json=as_json, report=report)


if __name__ == "__main__":
    cli.run("lock")
