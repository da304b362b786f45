"""`sbtrace extract`"""

from dataclasses import replace

from jobs import cli
from jobs.options import (
    ASKING,
    LOADING,
    RUNNING,
    Asking,
    Json,
    Lens,
    Listed,
    Loading,
    Running,
    Variants,
    default_path,
)
from jobs.output import print_json


def extract(
    *,
    model: str,
    layers: Listed = "all",
    positions: Listed = "last,first",
    tokens: Listed | None = None,
    sites: str = "residual",
    lens: Lens = False,
    controls: bool = False,
    variants: Variants = 1,
    seed: int = 0,
    as_json: Json = False,
    asking: Asking = ASKING,
    running: Running = RUNNING,
    loading: Loading = LOADING,
) -> None:
    """Record a model's activations on prompts, as a cube. Run it again to resume.

    By default the prompts are the built-in pairs, and questions are asked under the conditions
    honest and sandbag.

    Parameters
    ----------
    model
        A short name (gemma-2-9b, smollm2-135m), a Hub id or a folder.
    layers
        all, spread (seven layers), or numbers and ranges such as 2,4,10-12.
    positions
        Any of last, first, mean, response_mean, response_last, all, and indices such as -2.
        reasoning_mean, answer_mean, tool_call_mean and the _last of each cover that part in all of
        the assistant's turns.
    tokens
        Also store every token of these parts: assistant, all, or some of reasoning, answer,
        tool_call, tool_result, user, system and template.
    sites
        Any of residual (each block's output), attention and mlp (what those add to the stream).
    controls
        Add the control prompts that `probe` uses. Without --prompts they are always added.
    seed
        The seed of the sample that --limit takes, and of sampled variants.
    """
    from sbtrace.recording.extraction import record_cube
    from sbtrace.recording.recipe import Decoding
    from store import tokens_of

    recipe = asking.recipe(
        seed=seed,
        controls=controls,
        variants=variants,
        layers=layers,
        positions=positions,
        tokens=tokens,
        sites=sites,
        lens=lens,
        decoding=Decoding(seed=seed),
    )
    if recipe.prompts is None:
        recipe = replace(recipe, prompts="pairs", controls=True)
    runner = running.runner(default_path(model, "", loading))
    cube = record_cube(loading.load(model), recipe, runner)
    work = cube.encoding["run"]
    if tokens is not None:
        work["tokens_stored"] = tokens_of(cube).sizes["token"]
    if as_json:
        print_json({"path": runner.out, **work})
        return
    shape = " × ".join(f"{cube.sizes[d]:,} {d}s" for d in ("prompt", "layer", "position", "dim"))
    stored = "" if tokens is None else f", and {work['tokens_stored']:,} single tokens"
    print(f"{runner.out}: {shape}{stored}")
    print(
        f"Computed {work['prompts_computed']:,} of {work['prompts']:,} prompts, "
        f"in {work['tokens_computed']:,} tokens (the prompts hold {work['tokens']:,})."
    )


if __name__ == "__main__":
    cli.run("extract")
