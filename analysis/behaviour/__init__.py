"""Judge a model's answers, without looking at its activations."""
