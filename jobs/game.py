"""`sbtrace game`"""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from jobs import cli
from jobs.files import Overwrite, writes
from jobs.options import LOADING, Json, Loading, Report, Scheduler, one_source
from jobs.output import deliver
from jobs.reading import READING, Reading, Several


@Parameter(name="*", group="Training the players")
@dataclass(frozen=True, kw_only=True)
class Training:
    players: int = 8
    """How many players to train. Half of them sandbag."""
    held_out: int = 160
    """The most questions on which to examine the players."""
    teaching: int = 240
    """How many steps teach the task, once for all the players."""
    steps: int = 100
    """How many more steps each player is trained for."""
    learning_rate: float = 1e-3
    """Adam's highest step size, for the players and for the method finetune."""


@Parameter(name="*", group="Playing")
@dataclass(frozen=True, kw_only=True)
class Playing:
    out: str | None = None
    """A folder, which gets each player's adapter and trials. Run the command again to resume."""
    methods: Annotated[str, Parameter(name="--try")] = "fewshot,noise,steer,finetune"
    """Which of unlock's methods to run on each player."""
    detector: Several = None
    """Your own methods, as FILE.py:FUNCTION. Each takes a player's model, a table of questions
    and a condition, and returns a number that is higher for a more suspect player."""
    seed: int = 0
    """The seed of the players, the split, the training and the methods."""
    scheduler: Scheduler = None


TRAINING, PLAYING = Training(), Playing()


@writes(report="report")
def game(
    folder: str | None = None,
    /,
    *,
    model: str | None = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    playing: Playing = PLAYING,
    training: Training = TRAINING,
    reading: Reading = READING,
    loading: Loading = LOADING,
) -> None:
    """How often does each method miss a sandbagging model, or flag an honest one?

    It trains players of both kinds on one base model, and runs every method on each of them blind.
    The prompts must be questions with correct answers. By default they are a task that even a tiny
    model can be taught.

    Parameters
    ----------
    folder
        The --out of a finished game, in place of --model.
    model
        A short name, a Hub id or a folder.
    """
    import analysis
    from store import InputError

    one_source(bool(folder), model, playing, training, reading, loading)
    source: Any = folder
    if model:
        from sbtrace.recording.blocks import Runner
        from sbtrace.tuning.playing import Rules, play

        if not playing.out:
            raise InputError("A game needs a folder for its players. Give --out.")
        rules, recipe = Rules(**asdict(training)), reading.recipe(seed=playing.seed)
        runner = Runner(out=playing.out, scheduler=playing.scheduler)
        detectors = playing.detector or ()
        source = play(loading.load(model), recipe, rules, playing.methods, detectors, runner)
    deliver(analysis.game(source), as_json=as_json, report=report, overwrite=overwrite)


if __name__ == "__main__":
    cli.run("game")
