"""What a program can rely on in the package, found by inspection. Run this to print it as JSON.

It describes how things are called and not how they are made, so a method may move to a base class or into C.
"""

import argparse
import ast
import collections.abc
import importlib
import inspect
import json
import pkgutil
import runpy
import types
from pathlib import Path
from unittest import mock

# Special methods that programs do not call. The tests of pickles cover the second line.
MACHINERY = {"__init__", "__new__", "__del__", "__init_subclass__", "__subclasshook__", "__annotate_func__"}
MACHINERY |= {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__getnewargs__"}
ENGINES = {"torchft", "verl", "vllm"}  # their plug-ins cannot be imported without them
UNBOUND = (classmethod, staticmethod, types.ClassMethodDescriptorType, types.BuiltinFunctionType)


def parameters(function, skip=0):
    try:
        found = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:
        return None
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": plain(p.default)})
        for p in found
    ]


def plain(value):
    return value if isinstance(value, int | float | str | None) else repr(value)


def describe_class(name, cls):
    public = [b for b in cls.__mro__[1:] if "._" not in f".{b.__module__}.{b.__name__}" and b.__module__ != "typing"]
    public += [abc for abc in map(vars(collections.abc).get, collections.abc.__all__) if issubclass(cls, abc)]
    traits = {f"subclass of {base.__name__}" for base in public}
    traits |= {"open to subclasses"} if cls.__flags__ & 1 << 10 else set()  # Py_TPFLAGS_BASETYPE
    traits |= {"weakly referenceable"} if cls.__weakrefoffset__ else set()
    yield name, {"kind": "class", "parameters": parameters(cls), "traits": sorted(traits)}
    for member in dir(cls):
        static, value = inspect.getattr_static(cls, member), getattr(cls, member, None)
        if member.startswith("__"):
            if callable(value) and member not in MACHINERY:
                yield f"{name}.{member}", {"kind": "special method"}
        elif member.startswith("_"):
            continue
        elif not callable(value):
            yield f"{name}.{member}", {"kind": "attribute"}
        elif isinstance(static, UNBOUND):
            yield f"{name}.{member}", {"kind": "class method", "parameters": parameters(value)}
        else:
            yield f"{name}.{member}", {"kind": "method", "parameters": parameters(value, skip=1)}


def describe_module(module):
    for member in module.__all__:
        name, value = f"{module.__name__}.{member}", getattr(module, member)
        if inspect.isclass(value):
            yield from describe_class(name, value)
        elif callable(value):
            yield name, {"kind": "function", "parameters": parameters(value)}
        else:
            yield name, {"kind": "attribute"}


def describe_parser(name, parser):
    required = [action.option_strings or action.dest for action in parser._actions if action.required]
    yield name, {"kind": "command", "required": len(required)}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from describe_parser(f"{name} {command}", subparser)
            continue
        traits = [f"able to take {choice}" for choice in action.choices or ()]
        traits += ["repeatable"] if isinstance(action, argparse._AppendAction) else []
        for flag in action.option_strings or [action.dest]:
            kind = "switch" if action.nargs == 0 else "option"
            yield f"{name} {flag}", {"kind": kind, "default": plain(action.default), "traits": traits}


def command_line():
    """The parser that `python -m monarch_rdma` builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            runpy.run_module("monarch_rdma", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def describe_source(module, text):
    """Without importing it: a plug-in's public classes, with their fields and their constructors' parameters."""
    yield f"monarch_rdma.{module}", {"kind": "module"}
    for node in ast.parse(text).body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            name = f"monarch_rdma.{module}.{node.name}"
            yield name, {"kind": "class"}
            for member in node.body:
                if isinstance(member, ast.AnnAssign):
                    yield f"{name}.{member.target.id}", {"kind": "field"}
                elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
                    for parameter in (*member.args.args[1:], *member.args.kwonlyargs):
                        yield f"{name}({parameter.arg}=)", {"kind": "parameter"}


def describe_package():
    import monarch_rdma

    found = dict(describe_module(monarch_rdma))
    for module in pkgutil.iter_modules(monarch_rdma.__path__):
        if module.name in ENGINES:
            found.update(describe_source(module.name, Path(monarch_rdma.__path__[0], f"{module.name}.py").read_text()))
        elif not module.name.startswith("_"):
            found.update(describe_module(importlib.import_module(f"monarch_rdma.{module.name}")))
    found["monarch_rdma.__version__"] = {"kind": type(monarch_rdma.__version__).__name__}
    found.update({f"stats()[{key!r}]": {"kind": type(value).__name__} for key, value in monarch_rdma.stats().items()})
    found.update(describe_parser("monarch-rdma", command_line()))
    return {"file": monarch_rdma.__file__, "names": found}


def breaks(old, new):
    """Each way in which a program written against the old names could fail with the new."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        for field in ("kind", "default", "required"):
            if was.get(field) != now.get(field):
                yield f"{name}: its {field} was {was.get(field)!r}, and is {now.get(field)!r}"
        yield from (f"{name} is no longer {t}" for t in was.get("traits", ()) if t not in now.get("traits", ()))
        if was.get("parameters") is not None:
            yield from (f"{name}: {what}" for what in parameter_breaks(was["parameters"], now.get("parameters")))


def parameter_breaks(old, new):
    if new is None:
        yield "it has no signature"
        return
    unmatched = list(new)
    for place, was in enumerate(old):
        if was["kind"].startswith("VAR_"):
            matches = [p for p in new if p["kind"] == was["kind"]]
        elif was["kind"] == "POSITIONAL_ONLY":
            matches = new[place : place + 1]
        else:
            matches = [p for p in new if p["name"] == was["name"]]
        if not matches:
            yield f"{was['name']} is gone"
            continue
        (now,) = matches
        unmatched = [p for p in unmatched if p is not now]
        if now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{was['name']} has become {now['kind']}"
        elif was["kind"] == "POSITIONAL_OR_KEYWORD" and new.index(now) != place:
            yield f"{was['name']} has moved"
        if "default" in was and ("default" not in now or was["default"] != now["default"]):
            yield f"{was['name']} no longer defaults to {was['default']!r}"
    for now in unmatched:
        if "default" not in now and not now["kind"].startswith("VAR_"):
            yield f"{now['name']} is new and required"


if __name__ == "__main__":
    print(json.dumps(describe_package()))
