"""What the Tab key offers. typer keeps those that begin as typed; with none, the shell offers files."""

from collections.abc import Callable

from rocmlab.model.resources import DATA, NOTEBOOKS


def among(*words: str) -> Callable[[], list[str]]:
    return lambda: list(words)


def in_list(*words: str) -> Callable[[str], list[str]]:
    """For the last word of a comma list."""

    def complete(incomplete: str) -> list[str]:
        *given, _ = incomplete.split(",")
        return [",".join((*given, word)) for word in words if word not in given]

    return complete


devices = among("cpu", "cuda")


def notebooks() -> list[str]:
    return sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))


def logs() -> list[str]:
    return sorted(path.stem for path in (DATA / "examples").glob("*.log"))


def variables() -> list[str]:
    from rocmlab.knowledge.variables import variables

    return list(variables())


def switches() -> list[str]:
    from rocmlab.knowledge.switches import switches

    return list(switches())
