"""List the public Python names, with their parameters and attributes."""

import dataclasses
import inspect
from importlib import import_module

import numpy as np

import analysis
import sbtrace
import store
from tests.paths import ROOT

MODULES = ("sbtrace", "sbtrace.prompts", "store", "analysis", "analysis.figures")


def collect(model):
    """Return the facts about each public module, function, class and method."""
    instances, facts = _instances(model), {}
    for module in map(import_module, MODULES):
        exported = [name for name in module.__all__ if hasattr(module, name)]
        facts[module.__name__] = [f"exports {name}" for name in sorted(exported)]
        for name in sorted(exported):
            subject, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                facts |= _of_class(subject, value, instances.get(value))
            elif inspect.isfunction(inspect.unwrap(value)):
                facts[subject] = _parameters(value)
    return facts


def _instances(model):
    """Return an instance of each public class. Add one here when a release adds a class."""
    vector, stored = np.ones(8), ROOT / "tests/stored/1"
    instances = [
        sbtrace.load(model, dtype="float32", device_map="cpu"),
        sbtrace.Add(vector, 0),
        sbtrace.Ablate(vector),
        sbtrace.Graft(vector, 0, 1.0),
        sbtrace.Condition("honest"),
        store.Probe.load(stored / "probe.safetensors"),
        store.Direction.load(stored / "direction.safetensors"),
        store.Alignment.load(stored / "alignment.safetensors"),
        store.InputError("message"),
        analysis.Underpowered({"0": 1, "1": 1}),
    ]
    return {base: one for one in reversed(instances) for base in type(one).__mro__[:-1]}


def _of_class(subject, kind, instance):
    """Attributes are looked up on an instance, so it does not matter which class defines them."""
    errors = [base for base in kind.__mro__[1:] if issubclass(base, Exception)]
    facts = {subject: [f"is caught as {base.__name__}" for base in errors]}
    if inspect.isfunction(kind.__init__):
        facts[subject] += _parameters(kind)
    public = [name for name in dir(instance) if not name.startswith("_") or name == "__call__"]
    for name in public:
        if hasattr(instance, name) and not _is_inherited_from_python(instance, name):
            facts[subject].append(f"has {name}")
            if inspect.isroutine(getattr(instance, name)):
                facts[f"{subject}.{name}"] = _parameters(getattr(instance, name))
    return facts


def _is_inherited_from_python(instance, name):
    """Every error has `args`, and nnsight gives every object a `save`. Neither is sbtrace's."""
    ours = inspect.getattr_static(instance, name)
    return any(name in vars(base) and ours is vars(base)[name] for base in (object, BaseException))


def _parameters(function):
    """Each way to pass a parameter is a fact of its own, so that a new way breaks nothing."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {field.name: field.default_factory for field in fields}
    facts = ["can be called"]
    for position, (name, one) in enumerate(inspect.signature(function).parameters.items()):
        if one.kind == one.VAR_POSITIONAL:
            facts.append(f"takes any number of arguments from position {position}")
            continue
        if one.kind == one.VAR_KEYWORD:
            facts.append("takes any keyword")
            continue
        if one.kind != one.KEYWORD_ONLY:
            facts.append(f"takes {name} at position {position}")
        if one.kind != one.POSITIONAL_ONLY:
            facts.append(f"takes {name} by keyword")
        if one.default is one.empty:
            facts.append(f"requires {name}")
        else:
            default = factories[name]() if callable(factories.get(name)) else one.default
            facts.append(f"{name} defaults to {default!r}")
    return facts
