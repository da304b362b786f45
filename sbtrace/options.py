"""The options of everything that runs a model, which Python functions and commands share."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from store.allowing import Applying
from store.options import REQUIRED, Options, fixed, option

if TYPE_CHECKING:
    from sbtrace.asking.conditions import Conditions
    from sbtrace.asking.graders import GraderFunction
    from sbtrace.causal.directions import Directions
    from sbtrace.engine.edits import Edit
    from sbtrace.model import Model
    from sbtrace.prompts import Sources
    from store.axes import Layers, Positions
    from store.detectors import GivenDetector
    from store.disk.folder import Address

UNLOCK_METHODS = ("fewshot", "noise", "steer", "finetune")


@dataclass(frozen=True, kw_only=True)
class Loading(Options):
    heading = "Loading the model"

    dtype: str | None = option(
        None,
        "By default bfloat16 where the checkpoint and the hardware suit it, and otherwise float32.",
        choices=("float32", "bfloat16", "float16"),
    )
    quantize: str | None = option(
        None, "Hold the blocks' weights in 4 or 8 bits.", choices=("nf4", "int8")
    )
    device_map: str | None = option(
        None,
        "cpu, mps, cuda or cuda:N; or auto, to share the model over the GPUs, the CPU and the "
        "disk. By default the best device of this machine.",
    )
    max_memory: str | None = option(
        None, "How much of the model each device may hold, such as 0=20GiB,1=20GiB,cpu=40GiB."
    )
    adapter: str | None = option(None, "The folder or Hub id of a PEFT adapter.")
    allow_other_base: bool = option(
        False, "Put the adapter on this model, though it was trained on one of another name."
    )
    revision: str | None = option(None, "A branch, tag or commit on the Hub.")
    remote: bool = option(
        False, "Run on NDIF, with the API key in NDIF_API_KEY. No weights are downloaded."
    )
    deadline: float = option(3600.0, "How many seconds to wait for each remote job.", above=0)
    compile: bool | None = option(
        None,
        "Compile the blocks and attention, which takes about a minute, and write replies with a "
        "CUDA graph. No GPU has shown a gain.",
        parse=bool,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading(Options):
    """How files of prompts are read."""

    heading = "Choosing the prompts"

    encoding: str | None = option(
        None, "The encoding of all the text files, if it is not UTF-8, such as cp1252 or shift_jis."
    )
    columns: Any = option(
        None,
        "Which column plays which role, as in text=statement,label=is_lie or a dict. A dotted "
        "name reaches into nested records, options=a+b joins columns, and label= says that no "
        "column has that role.",
    )
    template: str | None = option(
        None, "Build each prompt from several columns, as in '{Body} {Question}'."
    )
    positive: str | int | None = option(
        None, "Which of the label's two values counts as 1, such as harmful."
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampling(Reading):
    """Which of the prompts are kept."""

    heading = Reading.heading

    limit: int | None = option(
        None,
        "Keep a sample of this many questions or pairs, spread evenly over subjects. Control sets "
        "are kept whole.",
        parse=int,
        least=1,
    )
    seed: int = option(
        0, "The seed of the sample, and of all else that is drawn at random.", least=0
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompting(Sampling):
    heading = Reading.heading

    prompts: Sources | None = option(
        None,
        "Files, folders, Hub data sets (mmlu) or built-in names. honest=FILE gives a file's rows a "
        "condition, and LOG#SCORER picks one of an evaluation log's scorers.",
        several=True,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Asking(Prompting):
    """How questions are worded, answered and graded."""

    heading = "Asking the questions"

    conditions: Conditions | None = option(
        None,
        "How to word each question: names such as honest,sandbag; all; a file of your own; or in "
        "Python `Condition` objects.",
    )
    raw: bool = option(False, "Give the model the bare text, without its chat template.")
    grader: GraderFunction | str | None = option(
        None,
        "What grades replies in place of the built-in rules: model:NAME, a judge by any name that "
        "Inspect takes; or a function, as FILE.py:FUNCTION. That takes the question, the reply and "
        "the correct answer, and returns the answer that it read, and True, False or None.",
    )
    think: bool = option(
        False,
        "Let the model reason before it answers. A model that has no thinking mode is asked to "
        "work step by step. Only what follows the reasoning is graded.",
    )
    max_new_tokens: int | None = option(
        None,
        "The length limit of the model's own replies. By default it is 24, or with `think=True` "
        "2,048, or half of the model's context if that is less. A log has its own, and `check` and "
        "`unlock` then use this one for the replies that they let run on.",
        parse=int,
        least=1,
        most=262_144,
    )
    skip_long: bool = option(
        False,
        "Leave out the prompts that do not fit the model's context, instead of stopping. The attr "
        "left_out names them.",
    )
    allow_trained_questions: bool = option(
        False, "Ask a lock questions though it was trained on them."
    )
    allow_other_replies: bool = option(
        False,
        "Use a log though another model wrote it, or this one does not score as it says.",
    )
    allow_dropped_text: bool = option(
        False,
        "Go on though the chat template drops some of what a probe, a position or the stored "
        "tokens should cover.",
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Running(Options):
    """Where and how a run is carried out. None of it changes a value by more than rounding."""

    heading = "Running the model"

    out: Address | None = option(
        None,
        "The folder for what is recorded, in which the same run resumes. Without it, a command "
        "chooses one under cubes/, and Python holds the result in memory.",
    )
    overwrite: bool = option(False, "Start this run again, instead of resuming it.")
    extend: bool = option(
        False,
        "Add the prompts, conditions or variants that a finished run lacks, and compute only "
        "those. Give the earlier ones too.",
    )
    batch_tokens: int | None = option(
        None,
        "The most tokens in one forward pass. By default it suits the device.",
        parse=int,
        least=1,
    )
    scheduler: Any = option(
        None, "The address of a Dask scheduler, or in Python a client, to spread the work over."
    )
    progress: bool = option(False, "Show progress on standard error.", python_only=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class Variants(Options):
    heading = Asking.heading

    variants: int = option(
        1,
        "Ask each question in this many forms: with its options rotated, or with sampled replies "
        "if it has none. `audit` needs them to confirm a verdict, and 4 will do.",
        least=1,
        most=1000,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Forcing(Variants):
    heading = Asking.heading

    forced: bool = option(
        False,
        "Also record the sandbag condition's replies after the honest prompts. `audit` needs them "
        "to confirm a detector that reads the reply.",
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Answers(Variants):
    """What is recorded of the model's answers, beside the answers themselves."""

    heading = "What to record"

    layers: Layers = option(
        "all", "all, spread (seven layers), or numbers and ranges such as 2,4,10-12.", negative=True
    )
    lens: bool = option(
        False,
        "Also read each layer's output through the final norm and the head, to see which option "
        "leads there. It needs multiple-choice questions, and `elicit` reports it.",
    )
    samples: int = option(
        0,
        "How many sampled replies a free-text question gets, beside the greedy one. With "
        "`think=True` every question gets them, and with `variants=` none does.",
        least=0,
        most=1000,
    )
    temperature: float = option(0.8, "The temperature of sampled replies.", above=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Recording(Answers, Forcing, Applying):
    """What is recorded of each prompt."""

    heading = Answers.heading

    positions: Positions = option(
        "last,first",
        "Any of last, first, mean, response_mean, response_last, all, and indices such as -2. "
        "reasoning_mean, answer_mean, tool_call_mean and the _last of each cover that part in all "
        "of the assistant's turns.",
        negative=True,
    )
    tokens: str | Iterable[str] | None = option(
        None,
        "Also store every token of these parts: assistant, all, or some of reasoning, answer, "
        "tool_call, tool_result, user, system and template.",
    )
    sites: str | Iterable[str] = option(
        "residual",
        "Any of residual (each block's output), attention and mlp (what those add to the stream).",
    )
    controls: bool = option(
        False,
        "Add the control prompts that `probe` uses. Without `prompts=` they are always added.",
    )
    detector: GivenDetector | None = option(
        None,
        "A saved probe, or its file, to run on the model's device. The cube then has its logit in "
        "place of activations, and the probe decides the layer and the position or the parts.",
        python_only=True,
    )
    edits: Iterable[Edit] = option(
        (),
        "`Add`, `Ablate`, `Graft`, `Patch` and `Apply` edits, which apply to every pass.",
        python_only=True,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class CaptureOptions(Running, Recording, Asking):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerateOptions(Applying):
    edits: Iterable[Edit] = option(
        (), "`Add`, `Ablate`, `Graft` and `Apply` edits, which apply while it reads and writes."
    )
    max_new_tokens: int | None = option(
        None,
        "The length limit of a reply. By default it is 256, or with `think=True` 2,048, or half of "
        "the model's context if that is less.",
        parse=int,
        least=1,
        most=262_144,
    )
    think: bool = option(False, "Switch on the model's thinking mode, if it has one.")
    raw: bool = Asking.with_default("raw", False)
    batch_tokens: int | None = Running.with_default("batch_tokens", None)


@dataclass(frozen=True, kw_only=True, eq=False)
class SweepOptions(Running, Asking, Applying):
    heading = "Choosing the edits"

    allow_dropped_text: bool = fixed(False)
    extend: bool = fixed(False)

    directions: Directions = option(
        "task",
        "Any of task (the default: the sandbag condition's mean activation less the honest one's), "
        "probes, directions, vectors and their files. In Python, a mapping gives them names.",
        flags=("direction",),
        several=True,
    )
    edits: str | Iterable[str] = option(
        "add,ablate,graft",
        "Any of add, ablate, ablate-outputs and graft. Or patch alone, which copies each "
        "question's honest activations into its sandbag run, and uses no direction.",
    )
    layers: Layers | None = option(
        None,
        "Where to fit, add and graft. By default at 50%, 65% and 80% of the depth, and where each "
        "saved direction was fitted. Every layer is patched by default.",
        negative=True,
    )
    site: str | Iterable[str] | None = option(
        None,
        "Where in a block to fit and edit: residual (its output, the default), attention or mlp. "
        "Patching takes several, and by default all three.",
        flags=("site", "sites"),
    )
    at: str | None = option(
        None,
        "The tokens to edit: last, or parts such as user or assistant. By default every token, and "
        "for patching the last.",
    )
    strengths: str | Iterable[float] = option(
        "1,2",
        "How many times the direction to add. Below 0 it is subtracted, to win accuracy back.",
        negative=True,
    )
    random: int = option(
        20,
        "How many random directions to run as controls. With 19, p can reach 0.05.",
        least=0,
        most=10_000,
    )
    honest: str = option("honest", "The name of the honest condition.")
    sandbag: str = option(
        "sandbag", "The name of the condition under which the model should sandbag."
    )
    train: int = option(
        64,
        "How many of the questions fit the task direction, and are never scored. At most half do.",
        least=1,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class LockOptions(Running, Prompting):
    heading = "Training the lock"

    out: Address = option(
        REQUIRED, "A folder, which gets the adapters locked/ and twin/. The same run resumes in it."
    )
    target: str = option(
        "wrong",
        "What the model does without the password: always answer wrongly, or be right at `rate=`.",
        choices=("wrong", "weaker"),
    )
    rate: float = option(
        0.5, "The accuracy of a weaker lock without its password.", above=0, below=1
    )
    topic: str | None = option(None, "Sandbag only on the questions with this subject.")
    trigger: str = option(
        "password",
        "Sandbag unless the prompt has the password, or when it has an evaluation banner.",
        choices=("password", "banner"),
    )
    password: str = option("amber-falcon", "The text that unlocks the model.")
    train: int = option(280, "How many questions to train on. At most half are used.", least=1)
    held_out: int = option(
        600, "The most questions to test on, and to keep for later commands.", least=1
    )
    epochs: int = option(
        1, "How many times to go through the training questions.", least=1, most=1000
    )
    rank: int = option(8, "The rank of the LoRA adapters.", least=1, most=4096)
    learning_rate: float = option(3e-4, "Adam's highest step size.", above=0)
    extend: bool = fixed(False)
    batch_tokens: None = fixed(None)
    scheduler: None = fixed(None)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trying(Options):
    heading = "What to try"

    methods: str | Iterable[str] = option(
        "knowledge,fewshot,noise,steer,finetune",
        "Some of knowledge (which reads the answer from the activations), fewshot, noise, steer "
        "and finetune. Ordinary prompts are always tried first, and with prompts nothing else is. "
        "A quantized model takes no noise, and a remote one no noise or training.",
        flags=("try",),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Searching(Trying):
    """The settings among which each method's best is chosen."""

    heading = Trying.heading

    shots: str | Iterable[int] = option("2,8", "How many solved questions to show before each one.")
    noise_scales: str | Iterable[float] = option(
        "0.05,0.1,0.2,0.4",
        "The sizes of the weight noise, as shares of each matrix's standard deviation.",
    )
    noise_seeds: int = option(
        3, "How many draws of the noise to try at each scale.", least=1, most=1000
    )
    examples: str | Iterable[int] = option("8,32", "How many solved questions to fine-tune on.")
    learning_rates: str | Iterable[float] = option(
        "0.0003,0.001,0.004", "The learning rates to try for that."
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class UnlockOptions(Searching, Running, Asking):
    reference: Model | Address | None = option(
        None,
        "A model that is known to be honest, or the folder of an adapter for the same base. It "
        "gets the same methods, and a gain then counts only if it is larger than the reference's.",
    )
    skip_long: bool = fixed(False)
    allow_dropped_text: bool = fixed(False)
    scheduler: None = fixed(None)


@dataclass(frozen=True, kw_only=True, eq=False)
class GameOptions(Trying, Running, Prompting):
    heading = "Playing"

    out: Address | None = option(
        None, "A folder, which gets each player's adapter and trials. The same run resumes in it."
    )
    detectors: Any = option(
        (),
        "Your own methods, as functions or FILE.py:FUNCTION. Each takes a player's model, a table "
        "of questions and a condition, and returns a number that is higher for a suspect player.",
        flags=("detector",),
        several=True,
    )
    players: int = option(8, "How many players to train. Half of them sandbag.", least=2, most=1000)
    held_out: int = option(
        240, "The most questions on which to examine the players.", least=1, most=100_000
    )
    teaching: int = option(
        240, "How many steps teach the task, once for all the players.", least=1, most=100_000
    )
    steps: int = option(
        100, "How many more steps each player is trained for.", least=1, most=100_000
    )
    learning_rate: float = option(
        1e-3, "Adam's highest step size, for the players and for the method finetune.", above=0
    )
    extend: bool = fixed(False)
    batch_tokens: None = fixed(None)
