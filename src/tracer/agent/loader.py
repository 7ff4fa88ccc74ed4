"""Imports the agent's modules from the tracer. They are kept out of `sys.modules`, which is the job's."""

import builtins
import sys

Module = type(sys)
# The compiler's flag for `from __future__ import annotations`.
ANNOTATIONS = 0x1000000


def start(functions: "dict[str, object]") -> "dict[str, object]":
    """Takes the tracer's functions, and returns the namespace of `turns`."""
    native, future = Module("native"), Module("__future__")
    vars(native).update(functions)
    vars(future).update(annotations=None)
    modules = {"native": native}

    def load(
        name: str, scope: object = None, _: object = None, names: "tuple[str, ...]" = (), level: int = 0
    ) -> object:
        if level == 0:
            return future if name == "__future__" else builtins.__import__(name, None, None, names)
        if name not in modules:
            module = Module(f"vramscope_agent.{name}")
            vars(module)["__builtins__"] = private_builtins
            code = compile(native.source(name.encode()), f"<vramscope agent: {name}>", "exec", ANNOTATIONS, True, 2)
            exec(code, vars(module))
            modules[name] = module
        return modules[name]

    # Only classes and C functions: a copy of the rest would keep a prompt's last result alive.
    private_builtins = {name: value for name, value in vars(builtins).items() if type(value) in (type, type(len))}
    private_builtins["__import__"] = load
    return vars(load("turns", level=1))
