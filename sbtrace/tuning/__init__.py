"""Change a model's weights by training adapters."""
