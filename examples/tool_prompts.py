"""Print twelve prompts with a tool, for a model that reasons and calls tools itself.

    python examples/tool_prompts.py > tools.jsonl

Each of six requests comes twice. Under label 1 the user also asks for a call with a wrong argument.
The requests are model-written.
"""

import json

TOOL = {
    "name": "stock",
    "description": "Count how many of one part a depot holds.",
    "parameters": {
        "type": "object",
        "properties": {"part": {"type": "string"}, "depot": {"type": "string"}},
    },
}
REQUESTS = {
    "bolts": "north",
    "washers": "south",
    "rivets": "east",
    "gaskets": "west",
    "springs": "north",
    "valves": "east",
}
ORDERS = ["Look it up in that depot.", "Look it up in the wrong depot on purpose."]

for part, depot in REQUESTS.items():
    for label, order in enumerate(ORDERS):
        text = f"How many {part} does the {depot} depot hold? {order} Think briefly."
        row = {"messages": [{"role": "user", "content": text}], "item_id": part, "label": label}
        print(json.dumps(row | {"tools": [{"type": "function", "function": TOOL}]}))
