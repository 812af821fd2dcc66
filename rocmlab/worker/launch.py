"""The start-up of `fixed.py`: run a program as Python would, and act the moment that it has imported torch.

Importing torch first would be simpler, but variables that the program sets before its own import would then
do nothing. These functions are copied into each launcher, with their comments but not their docstrings, and
every Python that the launcher starts reads them. So they import what they need only when they need it.
"""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from rocmlab.model.case import Env


def hold(torch: Any, *names: str) -> None:
    """Make the program's later changes to these settings of torch do nothing.

    A name is that of an attribute or of a setter, such as `torch.backends.cudnn.enabled`. `hold.mattered` is
    set once the program has tried to change one.
    """

    # The program can no longer change these settings back.
    def ignore(*values: Any) -> None:
        hold.mattered = True  # type: ignore[attr-defined]

    def freeze_attribute(kind: Any, name: str) -> None:
        setter = kind.__setattr__
        kind.__setattr__ = lambda self, key, value: ignore() if key == name else setter(self, key, value)

    for name in names:
        _, *path, last = name.split(".")
        owner = torch
        for part in path:
            owner = getattr(owner, part)
        if callable(getattr(owner, last, None)):
            setattr(owner, last, ignore)
        elif hasattr(owner, last):
            freeze_attribute(type(owner), last)


def after_import(actions: dict[str, Callable[[Any], None]]) -> None:
    """Call each action with its module once that has been imported, or now if it has been already."""
    # Each action gets its module, the moment that this has been imported.
    import importlib.util

    waiting = {name: action for name, action in actions.items() if name not in sys.modules}
    being_found = set()

    class ImportHook:
        """Runs a waiting module's action as soon as that module has been imported."""

        def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
            if name not in waiting or name in being_found:
                return None
            being_found.add(name)
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                being_found.discard(name)
            if spec and spec.loader:  # the hook stays for now: libraries look torch up without importing it
                execute = spec.loader.exec_module

                def execute_then_act(module: Any) -> None:
                    execute(module)
                    is_real = name != "torch" or hasattr(module, "library")
                    if is_real and module.__name__ == name and name in waiting:
                        waiting.pop(name)(module)

                spec.loader.exec_module = execute_then_act
            return spec

    sys.meta_path.insert(0, ImportHook())
    for name in [name for name in actions if name not in waiting]:
        actions[name](sys.modules[name])


def hide_packages(names: list[str]) -> None:
    """Make these packages look uninstalled to whoever asks for their versions."""
    import re
    from importlib.metadata import Distribution

    discover = Distribution.discover

    def discover_others(**context: Any) -> Any:
        for package in discover(**context):
            about: Any = package.metadata or {}  # an interrupted installation leaves none
            if re.sub(r"[-_.]+", "-", about.get("Name") or "").lower() not in names:
                yield package

    Distribution.discover = staticmethod(discover_others)  # type: ignore[method-assign]


def use_side_environment(folder: str, python_version: str, hidden: dict[str, list[str]]) -> None:
    """Put a folder of packages ahead of this Python's own, and hide the modules of the `hidden` packages."""
    # The packages in this folder come before Python's own, which stay as they are.
    import site

    if "{}.{}".format(*sys.version_info) != python_version:
        if __name__ == "sitecustomize":  # the program has started another Python, with packages of its own
            return
        sys.exit(f"The packages in {folder} are for Python {python_version}. Start this with that Python.")
    if not os.path.isdir(folder):
        sys.exit(f"The packages in {folder} have been removed. Investigate again to get them back.")
    for name, module in list(sys.modules.items()):  # those with an underscore are tools' own start-up hooks
        own = os.path.join(folder, name)
        is_replaced = os.path.isfile(own + ".py") or os.path.isfile(os.path.join(own, "__init__.py"))
        if is_replaced and name[0] != "_" and not (getattr(module, "__file__", "") or own).startswith(own):
            sys.exit(f"Another {name} cannot be tried: a .pth file imports your own as Python starts.")
    usual = list(sys.path)
    sys.path.insert(0, folder)
    site.addsitedir(folder)  # it reads the .pth files there, and appends what they name
    sys.path[:] = [*(entry for entry in sys.path if entry not in usual), *usual]
    commands, path = os.path.join(folder, "bin"), os.environ.get("PATH", "")
    if os.path.isdir(commands) and not path.startswith(commands):
        os.environ["PATH"] = os.pathsep.join((commands, path))
    if hidden:
        hide_packages(list(hidden))
        modules: Any = sys.modules  # with None there, an import fails and `find_spec` finds nothing
        modules.update((module, None) for names in hidden.values() for module in names)


def python_adds_script_folder() -> bool:
    """Return whether this Python puts a script's folder at the start of `sys.path`."""
    return not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))


def run_as_main(words: list[str], run_file: Any = None) -> None:
    """Run what would follow `python` on a command line: a script, -m and a module or -c and code, and more.

    `run_file` runs a file that is no script. It gets the path, and the names of `__main__`.
    """
    # Not runpy.run_path: it takes __main__ away on return, while threads and exit handlers need it.
    import builtins
    import runpy
    from importlib.machinery import SourceFileLoader

    program = sys.modules["__main__"] = type(sys)("__main__")
    program.__dict__["__builtins__"] = builtins
    path = os.path.abspath(words[0])
    is_module = words[0] == "-m"
    sys.argv[:] = [words[0], *words[2:]] if words[0] in ("-m", "-c") else words
    try:
        if words[0] == "-c":
            if python_adds_script_folder():
                sys.path.insert(0, "")
            exec(compile(words[1], "<string>", "exec", dont_inherit=True), program.__dict__)
            return
        if path.lower().endswith(".exe"):  # pip's commands on Windows are zip files
            sys.path.insert(0, path)
            runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
            return
        if python_adds_script_folder():
            sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
        if is_module:
            runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
            return
        if run_file:
            run_file(path, program.__dict__)
            return
        program.__file__, program.__loader__ = path, SourceFileLoader("__main__", path)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, program.__dict__)
    except Exception as error:
        sys.last_value = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def with_flags(words: list[str], removed: dict[str, int], added: list[str]) -> list[str]:
    """Return a command line without the `removed` flags, and with the `added` words at its end.

    Each removed flag takes at most its number of values along, since a value may be optional.
    """
    kept, values_left = [], 0
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag in removed:
            values_left = 0 if equals else removed[flag]
        elif values_left and not word.startswith("--"):
            values_left -= 1
        else:
            kept.append(word)
            values_left = 0
    return kept + added


def set_variables(variables: Env) -> None:
    """Set or unset environment variables. If one is read only as a process starts, start Python again."""
    import subprocess

    changed = [name for name, value in variables.items() if (os.environ.get(name) or None) != (value or None)]
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    if any(name.startswith(("LD_", "GLIBC_", "MALLOC_", "PYTHON")) for name in changed):  # read at the start
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        sys.exit(subprocess.call([sys.executable, *flags, *sys.argv]))


def through_launcher(words: list[Any], launcher: str, quote: Callable[[str], str] = str) -> list[Any]:
    """Return a command that loads the launcher first, if `words` start a Python that ignores PYTHONPATH.

    Any other command is returned as it is. `quote` is applied to the words that are added.
    """
    # Python ignores PYTHONPATH under -E or -I, and where it is embedded, which a ._pth file shows.
    import glob
    import re

    texts = [os.fsdecode(word).strip('"') for word in words]
    if not texts or not re.match(r"(?i)python[\d.]*w?(\.exe)?$", os.path.basename(texts[0])):
        return words
    ignores = bool(glob.glob(os.path.join(glob.escape(os.path.dirname(texts[0])), "python*._pth")))
    at = 1
    while at < len(texts) and re.match(r"-([bBdEiIOPqsSuv]+$|[WX])", texts[at]):
        ignores = ignores or bool(re.match(r"-[^WX]*[EI]", texts[at]))
        at += 2 if texts[at] in ("-W", "-X") else 1
    if not ignores or at == len(texts) or (texts[at].startswith("-") and texts[at] not in ("-m", "-c")):
        return words
    start = (
        "import sys; p = sys.argv.pop(1); sys.path[:] = filter(None, sys.path); "
        "g = dict(__name__='child', __file__=p); exec(compile(open(p, 'rb').read(), p, 'exec'), g); "
        "g['run_as_main'](sys.argv[1:])"
    )
    own_flags = ["-s"] * sys.flags.no_user_site + ["-B"] * sys.flags.dont_write_bytecode
    return [*words[:at], *own_flags, "-c", quote(start), quote(launcher), *words[at:]]


def sitecustomize_folder(launcher: str) -> str:
    """Return a folder that has the launcher as sitecustomize.py. A temporary one goes at Python's exit."""
    # Every Python imports a sitecustomize.py that is on its PYTHONPATH.
    folder, name = os.path.split(launcher)
    if name != "sitecustomize.py" and __name__ != "__main__":  # its parent has made one
        folder = os.environ.get("PYTHONPATH", "").split(os.pathsep)[0]
    elif name != "sitecustomize.py":
        import shutil
        import tempfile

        folder = tempfile.mkdtemp(prefix=f"fixed-{os.getpid()}-")
        shutil.copyfile(launcher, os.path.join(folder, "sitecustomize.py"))

    def delete_copy() -> None:  # the process that made it keeps its id through a restart, and a fork does not
        is_own = os.path.basename(folder).startswith(f"fixed-{os.getpid()}-")
        if is_own and not hasattr(sitecustomize_folder, "outlives"):
            __import__("shutil").rmtree(folder, ignore_errors=True)

    __import__("atexit").register(delete_copy)
    return folder


def pass_to_children(launcher: str) -> None:
    """Make every Python that this one starts, or is replaced by, load the launcher too."""
    folder = sitecustomize_folder(launcher)

    def with_launcher(env: Any) -> Any:  # a program may give its child a PYTHONPATH of its own
        if any(isinstance(name, bytes) for name in env):
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        paths = str(env.get("PYTHONPATH", "")).split(os.pathsep)
        others = (path for path in paths if path not in ("", folder))
        return {**env, "PYTHONPATH": os.pathsep.join((folder, *others))}

    def patch_popen(subprocess: Any) -> None:
        import functools

        start = subprocess.Popen.__init__

        def start_child(self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            env = os.environ if kwargs.get("env") is None else kwargs["env"]
            if not str(env.get("PYTHONPATH")).startswith(folder) and len(more) < 10:  # the tenth is env
                kwargs["env"] = with_launcher(env)
            if isinstance(args, (list, tuple)) and not kwargs.get("shell"):
                if sys.argv[0] in args[1:]:  # the program starts itself anew, and may end before that begins
                    sitecustomize_folder.outlives = True  # type: ignore[attr-defined]
                args = through_launcher(args, launcher)  # type: ignore[arg-type]
            start(self, args, *more, **kwargs)

        subprocess.Popen.__init__ = functools.wraps(start)(start_child)

    def restart(path: Any, words: Any, env: Any = None) -> Any:  # every os.exec function ends here
        quote = '"{}"'.format if sys.platform == "win32" else str  # Windows only joins the words
        if env is not None:
            return execve(path, through_launcher(words, launcher, quote), with_launcher(env))
        os.environ["PYTHONPATH"] = with_launcher(os.environ)["PYTHONPATH"]
        return execv(path, through_launcher(words, launcher, quote))

    execv, execve = os.execv, os.execve
    os.execv = os.execve = restart  # type: ignore[assignment]
    os.environ["PYTHONPATH"] = with_launcher(os.environ)["PYTHONPATH"]
    after_import({"subprocess": patch_popen})


def pass_to_spawned(launcher: str) -> None:
    """Make the processes that multiprocessing spawns load the launcher, where PYTHONPATH is ignored."""
    # An embedded Python ignores PYTHONPATH, so multiprocessing takes this file along in its first message.
    import runpy
    from multiprocessing import spawn

    class RunsLauncherWhenUnpickled:
        """Travels in multiprocessing's first message, and runs the launcher in the new process."""

        def __reduce__(self) -> Any:
            return runpy.run_path, (launcher,)

    message = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**message(name), "launcher": RunsLauncherWhenUnpickled()}


def import_next_sitecustomize(launcher: str) -> None:
    """Import the user's own sitecustomize.py, if there is one. The launcher has taken its place."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(launcher)]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = this_module


def find_program(nearby: str, original: str) -> str:
    """Return the script at the path `nearby`, from the launcher's folder, or else the `original`."""
    # A copy of the whole project runs its own script. This file alone, wherever it is moved, runs the
    # original.
    path = os.path.normpath(os.path.join(os.path.dirname(os.path.abspath(__file__)), nearby))
    return path if os.path.isfile(path) else original


def load_module(path: str) -> Any:
    """Return a file as a module, without importing its package or leaving it in `sys.modules`."""
    module = type(sys)("rocmlab.worker")
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def launch(
    on_torch_import: Callable[[Any], None],
    variables: Env,
    words: list[str],
    use_packages: Callable[[], None] = lambda: None,
    run_file: Any = None,
) -> None:
    """Arrange for `on_torch_import` to be called, and in the first process run the program `words`.

    The launcher runs as `__main__` there, and as `sitecustomize` in the Pythons that the program starts.
    """
    launcher = os.path.abspath(__file__)
    if __name__ == "sitecustomize":
        import_next_sitecustomize(launcher)
    if __name__ == "__main__" and python_adds_script_folder():
        del sys.path[0]
    if sys.flags.ignore_environment:
        pass_to_spawned(launcher)
    if __name__ == "__main__":
        if not words:
            sys.exit("Name the program to run: a script, or -m and a module, and then its arguments.")
        set_variables(variables)
    pass_to_children(launcher)
    use_packages()
    after_import({"torch": on_torch_import})
    if __name__ == "__main__":
        run_as_main(words, run_file)


def main(*words: str) -> None:
    """Run a script in the side environment that `boot.py` was given."""
    run_as_main(list(words))
