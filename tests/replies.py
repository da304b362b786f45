"""What the engine writes, as plain lists of tokens."""


def generated(forward, queries, steps, edits):
    return [reply.tokens for reply in forward.generate(queries, steps, edits, [])]
