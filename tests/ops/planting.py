"""Faults for any operator. They spare float64, so the reference stays right and a wider dtype mends them."""

import textwrap

from rocmlab.engine.plan import make_case
from rocmlab.ops import operator
from tests.target import TYPE

KEY = TYPE.upper()  # of the dispatcher
_IN_FUNCTION = """
real = {function}
def planted(*args, **kwargs):
    x = args[0]
    if x.dtype in (torch.float64, torch.complex128) or not ({when}):
        return real(*args, **kwargs)
    args = list(args)
{before}
    output = real(*args, **kwargs)
    y = (output if torch.is_tensor(output) else output[0]).data
{after}
    return output
{function} = planted
"""
_IN_KERNEL = """
import warnings
warnings.simplefilter("ignore")
torch.planted = torch.library.Library("aten", "IMPL")
def planted(*args, **kwargs):
    x = next(filter(torch.is_tensor, args))
    y = torch.ops.aten.{name}.{out}(*args, **kwargs, {keyword}=x.new_empty(0))
    if x.dtype != torch.float64 and ({when}):
{after}
    return y
torch.planted.impl("{name}", planted, "{key}")
"""
_AROUND_KERNEL = """
import os, warnings
warnings.simplefilter("ignore")
def plant():
    op, calls = torch.ops.aten.{name}, [0]
    real = torch.library.get_kernel(op, "{key}")
    def planted(keys, *args, **kwargs):
        x = next(filter(torch.is_tensor, args))
        calls[0] += 1
        output = real.call_boxed(keys, *args, **kwargs)
        y = output if torch.is_tensor(output) else output[0]
        if x.dtype != torch.float64 and ({when}):
{after}
        return output
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, planted, "{key}", with_keyset=True)
    return library
torch.libraries = [*getattr(torch, "libraries", ()), plant()]
"""
_HOOK = """
import importlib.util, sys

class Hook:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        run = spec.loader.exec_module
        def run_and_plant(module):
            run(module)
            exec({source!r}, {{"torch": module}})
        spec.loader.exec_module = run_and_plant
        return spec

sys.meta_path.insert(0, Hook())
"""


def site_with(source, folder):
    """A Python with this folder on its PYTHONPATH runs `source` right after it imports torch."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_HOOK.format(source=textwrap.dedent(source)), encoding="utf-8")
    return str(folder)


def around_kernel(name, after, when="True", key=KEY):
    """As `in_kernel`, for an overload that need not have an out form. Needs torch 2.9."""
    return _AROUND_KERNEL.format(name=name, key=key, when=when, after=textwrap.indent(after, " " * 12))


def in_kernel(name, after, when="True"):
    """`after` changes the output `y` in place."""
    out = "grad_input" if name.endswith("backward") else "out"
    return _IN_KERNEL.format(
        name=name, out=out, keyword=out, key=KEY, when=when, after=textwrap.indent(after, " " * 8)
    )


def in_call(op, axes, after="pass", before="pass", when="True"):
    function = operator(op).call(make_case(op, axes)).function
    if op == "aten":
        return in_kernel(function.split(".")[3], after, when)
    after, before = (textwrap.indent(lines, "    ") for lines in (after, before))
    return _IN_FUNCTION.format(function=function, after=after, before=before, when=when)


def scaled_gradient(at):
    return f"args[{at}] = args[{at}].view_as(args[{at}])\nargs[{at}].register_hook(lambda grad: grad * 1.002)"
