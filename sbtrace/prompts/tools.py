"""Read definitions and calls of tools, in the forms of OpenAI, Anthropic, ShareGPT and Inspect."""

import json
from contextlib import suppress
from typing import Any

from sbtrace.prompts.cells import is_blank, plain
from sbtrace.prompts.nested import unpacked
from sbtrace.prompts.records import listing, notice
from store import InputError
from store.transcript import Call

_SCHEMAS = ("parameters", "input_schema", "inputSchema")
_ARGUMENTS = ("arguments", "input", "parameters", "args")


def read_tools(cell: Any, origin: str) -> list[dict[str, Any]]:
    """Return a cell's definitions in OpenAI's chat form, or none if it holds something else."""
    given = unpacked(cell)
    tools = [unpacked(tool) for tool in (given if isinstance(given, list) else [given])]
    functions = [_function(tool) for tool in tools]
    if not any(map(_is_definition, tools)):
        return []
    defined = [_definition(one) for one in functions if isinstance(one.get("name"), str)]
    if len(defined) < len(tools):
        notice(f"{origin}: passed over {len(tools) - len(defined)} tool(s) with no name.")
    return defined


def _is_definition(tool: Any) -> bool:
    function = _function(tool)
    return "name" in function and bool(
        "function" in tool or function.keys() & {"description", *_SCHEMAS}
    )


def _function(tool: Any) -> dict[str, Any]:
    inner = (tool.get("function") or tool) if isinstance(tool, dict) else None
    return {k: v for k, v in inner.items() if v is not None} if isinstance(inner, dict) else {}


def _definition(function: dict[str, Any]) -> dict[str, Any]:
    """Keep the order of the keys, because a chat template prints them as they come."""
    kept = {}
    for key, value in function.items():
        if key in _SCHEMAS:
            kept["parameters"] = _without_gaps(unpacked(value))
        elif key in ("name", "description", "strict", "return"):
            kept[key] = value
    return {"type": "function", "function": kept}


def _without_gaps(schema: Any) -> Any:
    """Drop the nulls with which Parquet gives every tool the properties of all the others."""
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if v is not None or k in ("default", "const")}
    return {key: _without_gaps(value) for key, value in kept.items()}


def read_calls(given: Any, origin: str) -> tuple[Call, ...]:
    """Return the calls in a value that holds one or a list of them, or their JSON text."""
    calls = unpacked(given)
    if is_blank(calls):
        return ()
    return tuple(_call(call, origin) for call in (calls if isinstance(calls, list) else [calls]))


def _call(given: Any, origin: str) -> Call:
    call = given if isinstance(given, dict) else {}
    inner = call.get("function") or call.get("custom")
    fields = inner if isinstance(inner, dict) else call
    name = inner if isinstance(inner, str) else fields.get("name")
    if not isinstance(name, str) or not name.strip():
        raise InputError(
            f"{origin}: cannot read the tool call {listing([given])}. Give it as a JSON object "
            "with a 'name' and 'arguments'."
        )
    arguments: Any = next((fields[key] for key in _ARGUMENTS if not is_blank(fields.get(key))), {})
    return Call(name, _parsed(arguments, origin), str(call.get("call_id") or call.get("id") or ""))


def _parsed(arguments: Any, origin: str) -> Any:
    """Parse arguments that are JSON text. A model may have written something else, which stays."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments, str):
            parsed = json.loads(arguments)
            parsed = _parsed(parsed, origin) if isinstance(parsed, str) else parsed
            return plain(parsed, origin) if isinstance(parsed, dict) else arguments
    return arguments


def as_declared(call: Call, tools: list[dict[str, Any]]) -> Call:
    """Drop the null arguments that a tool does not have, which Parquet adds from other calls."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    schema = schemas.get(call.name)
    if not isinstance(schema, dict) or not isinstance(call.arguments, dict):
        return call
    declared = schema.get("properties") or ()
    kept = {k: v for k, v in call.arguments.items() if v is not None or k in declared}
    return Call(call.name, kept, call.id)
