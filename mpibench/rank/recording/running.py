"""Runs a script in this process, just as `python SCRIPT` or `python -m MODULE` would."""

import builtins
import io
import os
import runpy
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import mpibench
from mpibench.config.script import Script
from mpibench.errors import BadInput

_OURS = str(Path(mpibench.__file__).parent) + "/", "<frozen runpy>", runpy.__file__


def check_script(script: Script) -> None:
    if not script.is_module and not (os.access(script.target, os.R_OK) and Path(script.target).is_file()):
        raise BadInput(
            f"the script {script.target[:200]} is not a file that can be read. For a module, use -m."
        )


def run_script(script: Script) -> None:
    """Its module stays `__main__` afterwards, for its threads, its workers and its exit handlers."""
    sys.argv[:] = [script.target, *script.arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if script.is_module else Path(script.target).resolve().parent)
    if script.is_module:
        runpy._run_module_as_main(script.target)  # type: ignore[attr-defined]
        return
    path = str(Path(script.target).absolute())
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def own_traceback(error: BaseException) -> str:
    """Returns the traceback that the script would show without mpibench."""
    shown: traceback.TracebackException | None
    whole = shown = traceback.TracebackException.from_exception(error)
    while shown:
        shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_OURS)]
        shown = shown.__cause__ or shown.__context__
    return "".join(whole.format())
