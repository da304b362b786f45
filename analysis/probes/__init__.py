"""Fit probes, test them against controls, and apply them to new prompts."""
