"""Patching every layer and site, against one hooked, batched pass for each setting."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import sbtrace
from benchmarks.timing import race, show

QUESTIONS = 2  # Each one's control is then the other.
MODULES = {"residual": "", "attention": ".self_attn", "mlp": ".mlp"}


def main():
    model = sbtrace.load("smollm2-135m", device_map="cpu")
    plain = AutoModelForCausalLM.from_pretrained(model.source, dtype=model.dtype)

    def ours():
        return sbtrace.sweep(model, "questions", limit=QUESTIONS, edits="patch")

    swept = ours()  # This also loads the model, which is not timed.
    runs = swept[["site", "layer", "control"]].to_dataframe().iloc[1:]
    prompts = [model.tokenizer.encode(text) for text in swept.rendered.values]

    def answer(sequences, hooks):
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
        last = range(len(ids)), [len(one) - 1 for one in sequences]

        def hook(change):
            def call(_module, _inputs, output):
                stream = output[0] if isinstance(output, tuple) else output
                stream[last] = change(stream[last])

            return call

        handles = [plain.get_submodule(path).register_forward_hook(hook(f)) for path, f in hooks]
        stream = plain.model(ids, use_cache=False).last_hidden_state[last]
        for handle in handles:
            handle.remove()
        return plain.lm_head(stream).float().log_softmax(-1)[:, swept.option_token.values]

    @torch.no_grad()
    def hooked():
        paths = [f"model.layers.{run.layer}{MODULES[run.site]}" for run in runs.itertuples()]
        honest = {}
        answer(prompts[::2], [(p, lambda x, p=p: honest.setdefault(p, x)) for p in set(paths)])
        sources = (honest[p].roll(int(c), 0) for p, c in zip(paths, runs["control"], strict=True))
        return np.array(
            [
                answer(prompts[1::2], [(path, lambda _, values=values: values)])
                for path, values in zip(paths, sources, strict=True)
            ]
        )

    def check(results):
        error = np.abs(results["sbtrace"].option_logprob.values[1:, 1::2] - results["hooks"]).mean()
        assert error < (1e-3 if model.dtype == "float32" else 0.15)

    seconds = race({"sbtrace": ours, "hooks": hooked}, check, rounds=1)
    show(f"Patching, {len(runs)} settings at the last token, {model.dtype}", seconds)


if __name__ == "__main__":
    main()
