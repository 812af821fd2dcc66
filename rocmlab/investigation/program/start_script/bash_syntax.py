"""Finding the commands of a shell script, and the places where it writes to a file or names itself."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocmlab.investigation.program.start_script.records import ScriptPlace
from rocmlab.model.errors import LabError

Span = tuple[int, int]
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_HIDDEN_COMMAND = re.compile(r"(?<!\\)(`|\$\((?!\())")


@dataclass
class BashSyntax:
    """The parts of a script that must change before bash may evaluate it, or in a copy of it."""

    commands: list[tuple[ScriptPlace, bool]] = field(default_factory=list)  # and whether its output is read
    written_files: list[Span] = field(default_factory=list)
    own_names: dict[Span, str] = field(default_factory=dict)  # `0` or `BASH_SOURCE`, after a $
    declarations: list[int] = field(default_factory=list)  # the end of each `declare` outside a function


def _nodes(node: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[Any, tuple[str, ...]]]:
    yield node, above
    for child in node.children:
        yield from _nodes(child, (*above, node.type))


def _is_unreadable(node: Any, above: tuple[str, ...], text: str) -> bool:
    """Return whether a node is a mistake, or may hide a command or a write that the parser has not seen."""
    own = text[node.start_byte : node.end_byte]
    if node.is_error or node.is_missing:
        return True
    if node.type == "heredoc_body":
        is_quoted = any(
            re.search("['\"\\\\]", part.text.decode("latin-1")) for part in node.parent.children[1:2]
        )
        return not is_quoted and bool(re.search(r"(?<!\\)`", own))
    if node.type == "command_substitution":
        return own.startswith("`") and "\\`" in own
    if node.type == ">" and "test_command" in above and node.parent.type == "binary_expression":
        test = node.parent
        while test.type != "test_command":
            test = test.parent
        return bool(test.children[0].type == "[") and "arithmetic_expansion" not in above
    return node.type in ("word", "regex", "extglob_pattern") and bool(_HIDDEN_COMMAND.search(own))


def parse_bash(path: Path, text: str) -> BashSyntax:
    """Return the parts of a `script_text`. Raise LabError for a line that cannot be read with certainty."""
    import tree_sitter
    import tree_sitter_bash

    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    # With only ASCII, and no carriage return, each character keeps its place.
    plain = re.sub(r"[^\0-\x7f]", "_", text).replace("\\\r\n", " \\\n").replace("\r\n", " \n")
    syntax = BashSyntax()
    for node, above in _nodes(parser.parse(plain.encode()).root_node):
        line, span = text.count("\n", 0, node.start_byte) + 1, (node.start_byte, node.end_byte)
        if _is_unreadable(node, above, text):
            raise LabError(
                f"{path.name}, line {line}: rocmlab cannot read this line safely; write it more plainly in a "
                "copy, or name the Python script, with its variables and arguments"
            )
        if node.type == "command":
            parts = [node.child_by_field_name("name"), *node.children_by_field_name("argument")]
            words = tuple((part.start_byte, part.end_byte) for part in parts)
            syntax.commands.append((ScriptPlace(path, line, words), bool({*above} & {*_SUBSTITUTIONS})))
        elif node.type == "file_redirect" and (file := node.child_by_field_name("destination")):
            sign, target = text[node.start_byte : file.start_byte], text[file.start_byte : file.end_byte]
            if (">" in sign and not (">&" in sign and target.isdigit())) or re.search(
                "/dev/(tcp|udp|tty)", target
            ):
                syntax.written_files.append((file.start_byte, file.end_byte))
        elif node.type.endswith("variable_name") and text[slice(*span)] in ("0", "BASH_SOURCE"):
            if above[-1] in ("simple_expansion", "expansion", "subscript"):
                syntax.own_names[span] = text[slice(*span)]
        elif node.type in ("declare", "typeset") and "function_definition" not in above:
            syntax.declarations.append(node.end_byte)
    return syntax
