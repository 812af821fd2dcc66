"""Naming a node of the user's workflow, and its model file, from the request that queued the workflow."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rocmlab.investigation.serving.exchange import Exchange
from rocmlab.knowledge.applications import NodeGraph

ADD_ONS = "custom_nodes/"  # the folder of the nodes that a user has installed
_MODEL_FILE = re.compile(r".+\.(safetensors|sft|ckpt|pt|pth|bin|gguf|onnx)", re.IGNORECASE)


@dataclass(frozen=True)
class Node:
    """A node as its user knows it."""

    id: str
    kind: str  # its class, such as VAEDecode
    title: str
    model_files: tuple[str, ...]  # that it loads, or gets its model from; the nearest first

    @property
    def private_words(self) -> tuple[str, ...]:
        """What the user has chosen or typed of it, and a shared page must hide."""
        is_renamed = self.title.replace(" ", "").lower() != self.kind.lower()
        return (*self.model_files, *([self.title] if is_renamed else []))


def _model_files(workflow: dict[str, Any], start: str, graph: NodeGraph) -> Iterator[str]:
    """Yield the model files of a node, and of the nodes that its model comes through."""
    visited = [start]
    for node_id in visited:
        for name, value in workflow.get(node_id, {}).get("inputs", {}).items():
            if isinstance(value, str) and _MODEL_FILE.fullmatch(value):
                yield value
            elif name in graph.model_inputs and isinstance(value, list) and str(value[0]) not in visited:
                visited.append(str(value[0]))  # a link is a node's id and the number of its output


def find_node(node_id: str, requests: Sequence[Exchange], graph: NodeGraph) -> Node | None:
    """Return the node with this id in the last of these requests that has one."""
    for request in reversed(requests):
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # it holds no workflow
            workflow = json.loads(request.request.content)["prompt"]
            # A node may grow others as it runs, whose ids begin with its own.
            own_id = node_id if node_id in workflow else node_id.partition(".")[0]
            kind = str(workflow[own_id]["class_type"])
            title = str(workflow[own_id].get("_meta", {}).get("title") or kind)
            return Node(own_id, kind, title, tuple(dict.fromkeys(_model_files(workflow, own_id, graph))))
    return None
