"""Adding 21 directions at 2 strengths, against one hooked, batched pass for each setting."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import sbtrace
from benchmarks.timing import race, show
from sbtrace.engine.batching import Query
from sbtrace.engine.edits import compiled
from sbtrace.engine.forward import Forward
from sbtrace.recording.plan import make_plan
from sbtrace.recording.recipe import Recipe

LAYER = 19  # the 20th of 30


def main():
    model = sbtrace.load("smollm2-135m", device_map="cpu")
    plain = AutoModelForCausalLM.from_pretrained(model.source, dtype=model.dtype)
    recipe = Recipe(prompts="questions", limit=8, conditions="honest")
    prompts = make_plan(model, recipe.worded(model)[0], recipe).rendered()[2]
    vectors = np.random.default_rng(0).normal(size=(21, model.width))
    settings = [(vector, strength) for vector in vectors for strength in (1, 2)]

    def ours():
        queries = [Query("", p.ids, answer_at=len(p.ids) - 1, options=p.options) for p in prompts]
        runs = [compiled([sbtrace.Add(v, LAYER, c)], model) for v, c in settings]
        return Forward(model.backend).read(queries, [], [[], *runs]).logprobs[1:]

    @torch.no_grad()
    def hooked():
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(p.ids) for p in prompts], batch_first=True
        )
        last, scores = [len(p.ids) - 1 for p in prompts], []
        for vector, strength in settings:
            step = torch.tensor(strength * vector).to(plain.dtype)
            hook = plain.model.layers[LAYER].register_forward_hook(
                lambda *call, s=step: call[2] + s
            )
            stream = plain.model(ids, use_cache=False).last_hidden_state[range(len(ids)), last]
            hook.remove()
            scores.append(plain.lm_head(stream).float().log_softmax(-1)[:, prompts[0].options])
        return np.array(scores)

    def check(results):
        error = np.abs(results["sbtrace"] - results["hooks"]).mean()
        assert error < (1e-3 if model.dtype == "float32" else 0.15)

    model.net  # noqa: B018 (loading is not timed)
    seconds = race({"sbtrace": ours, "hooks": hooked}, check, rounds=2)
    show(f"Sweep, 42 additions, {model.dtype}", seconds)


if __name__ == "__main__":
    main()
