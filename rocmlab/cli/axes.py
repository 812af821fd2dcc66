"""A command for each operator, with an option for each of its settings."""

from collections.abc import Iterable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Callable, Optional

import typer

from rocmlab.cli import completing
from rocmlab.model.axes import Axis
from rocmlab.model.case import show
from rocmlab.ops.core.spec import Operator


def _option(axis: Axis) -> Parameter:
    values = f" One or more of: {', '.join(map(show, axis.choices))}." if axis.choices else ""
    option = typer.Option(
        help=axis.help + values,
        metavar="LIST",
        autocompletion=completing.in_list(*map(show, axis.choices)),
        show_default=axis.default is not None and show(axis.default),
        rich_help_panel="More settings" if axis.advanced else "Settings (comma lists; repeatable)",
    )
    annotation = Annotated[Optional[list[str]], option]
    return Parameter(axis.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _bound(function: Callable[..., None], op: Operator) -> Callable[..., None]:
    def command(**given: Any) -> None:
        axes = {axis.name: values for axis in op.axes if (values := given.pop(axis.name))}
        function(op.name, axes, **given)

    parameters = [*list(signature(function).parameters.values())[2:], *map(_option, op.axes)]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def add_for_each(
    app: typer.Typer, function: Callable[..., None], ops: Iterable[Operator], **options: Any
) -> typer.Typer:
    """`function` takes the operator's name, the axes that were given, and then options of its own."""
    group = typer.Typer(**{"help": function.__doc__, "subcommand_metavar": "OP", **options})
    for op in ops:
        group.command(op.name, help=f"{op.title}.")(_bound(function, op))
    app.add_typer(group, name=function.__name__)
    return group
