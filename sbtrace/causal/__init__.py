"""Intervene on a model's activations, and record how its answers change."""
