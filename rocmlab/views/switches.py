"""The list that `rocmlab switches` prints."""

from __future__ import annotations

from rocmlab.knowledge.applications import applications
from rocmlab.knowledge.switch_entries import Switch
from rocmlab.knowledge.switches import general_switches, switches_of
from rocmlab.knowledge.variables import only_on
from rocmlab.views.blocks import Column, Paragraph, Stack, Table, monospace

_KINDS_OF_DEVICE = 3  # rocm, cuda and cpu


def switch_list() -> list[Stack]:
    """Return the switches for any program, and then each application's after its defaults on AMD."""
    blocks = [switch_block(name, switch) for name, switch in general_switches().items()]
    for owner, application in applications().items():
        if own := switches_of(owner):
            defaults = f" On an AMD GPU: {' '.join(application.on_amd)}" if application.on_amd else ""
            blocks.append(Stack([Paragraph(f"Only for {application.title}.{defaults}")]))
            blocks += [switch_block(name, switch) for name, switch in own.items()]
    return blocks


def switch_block(name: str, switch: Switch) -> Stack:
    """Return what a switch does and where, each of its values with its cost, and its sources."""
    rows = []
    for word, value in switch.values.items():
        clue = " It only hides a fault." if value.clue else ""
        rows.append((monospace(f"{name}={word}"), f"{value.change.format(word)}. Cost: {value.cost}{clue}"))
    details = Stack(
        [Table([Column(), Column(wraps=True)], rows), Paragraph(f"Sources: {'; '.join(switch.sources)}")],
        indented=True,
    )
    return Stack([Paragraph(f"{name}: {switch.about} {_where_it_applies(switch)}"), details])


def _where_it_applies(switch: Switch) -> str:
    if len(switch.used_by) >= _KINDS_OF_DEVICE:
        return "Applies everywhere."
    systems = "".join(f", on {system.title()}" for system in switch.systems)
    return f"Applies {only_on(switch.used_by)}{systems}."
