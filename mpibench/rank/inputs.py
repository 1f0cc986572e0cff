"""Finds the user's own files that a run depends on, so that an edit to any of them is noticed."""

import ast
import functools
import itertools
import json
import os
import re
import shlex
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mpibench.base.audit import listen
from mpibench.base.fingerprints import digest_of, fingerprint

_MOST_FILES = 1000
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/", "/lib", "/run/", "/var/lib/")
_FRAMEWORKS = ("mpibench", "torch", "tensorflow", "keras", "horovod", "numpy")  # these may be checkouts too
_PACKAGED = re.compile(r"/((site|dist)-packages|__pycache__|torchinductor_[^/]*)/|\.(egg|dist)-info/")
_OF_THE_SIZE = re.compile(r"\$\{?\w*(RANK|THREADS|NODES|JOBS|SLURM_|GPUS)")

_opened: list[tuple[str, bool]] | None = None  # each path, and whether it was opened for writing
# With their fingerprints at that time. A second run in one process finds its modules loaded.
_read_by: dict[Path, dict[Path, str | None]] = defaultdict(dict)


@contextmanager
def watching_model(model: Path) -> Iterator[None]:
    """Notes the modules that the block imports, and the files that it reads."""
    global _opened
    _listen()
    before, _opened = set(sys.modules), []
    try:
        yield
    finally:
        opened, _opened = _opened, None
    files = [path for path, _ in opened if not path.endswith((".py", ".pyc"))]
    written = {path for path, writes in opened if writes}
    paths = {Path(each).absolute() for each in (*users_modules(before), *files) if each not in written}
    _read_by[model] |= {path: fingerprint(path) for path in paths - {model} if _is_users(path)}


def users_modules(before: Collection[str]) -> dict[str, dict[str, Any]]:
    """The namespace of each that has been imported since, by its file."""
    new = (module for name, module in list(sys.modules.items()) if name not in before)
    own = (vars(each) for each in new if hasattr(each, "__dict__"))
    return {
        file: each
        for each in own
        if isinstance(file := each.get("__file__"), str)
        and str(each.get("__name__")).split(".")[0] not in _FRAMEWORKS
        and _is_users(Path(file).absolute())
    }


def model_inputs(model: Path) -> dict[str, str]:
    """Returns the attributes of /workload that describe what the model file has read."""
    return describe_inputs(_read_by[model], _read_by[model], _read_by[model])


def describe_inputs(
    paths: Iterable[Path], identifying: Iterable[Path], known: Mapping[Path, str | None] = {}
) -> dict[str, str]:
    """A sweep checks `inputs` when it resumes. `inputs_digest` separates curves."""
    first = sorted(paths, key=lambda path: (path not in known, path))[:_MOST_FILES]
    found = {str(path): digest for path in first if (digest := known.get(path) or fingerprint(path))}
    own = sorted(found[str(path)] for path in identifying if str(path) in found)
    return {"inputs": json.dumps(found), "inputs_digest": digest_of(own) if own else ""}


def command_inputs(program: Sequence[str], began: float, output: Path) -> dict[str, str]:
    named = named_files(program, began, output, Path.cwd())
    # A file for each number of ranks must not give each its own curve.
    return describe_inputs(named, [path for path, identifies in named.items() if identifies])


def named_files(program: Sequence[str], began: float, output: Path, folder: Path) -> dict[Path, bool]:
    """Once it has run: those that it names and has not written since `began`.

    Each is true unless its name depends on the size of the run.
    """
    named: dict[Path, bool] = {}
    for word in _words(program):
        with suppress(OSError, ValueError):
            path = folder / os.path.expandvars(os.path.expanduser(word))  # noqa: PTH111 (Path's raises on ~x)
            for each in sorted(path.parent.glob(path.name)) if "*" in path.name else [path]:
                holds_results = output.resolve().is_relative_to(each.resolve())
                if _is_users(each, folders=True) and not holds_results and not _written_since(each, began):
                    named |= dict.fromkeys(_with_imports(each), not _OF_THE_SIZE.search(word))
    return named


@functools.cache
def _listen() -> None:
    def note(name: Any, mode: str | None, flags: int) -> None:
        if _opened is not None and isinstance(name, str | bytes | os.PathLike):
            _opened.append((os.fsdecode(name), bool(flags & (os.O_WRONLY | os.O_RDWR))))

    listen("open", note)


@functools.cache
def _not_the_users() -> tuple[str, ...]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platlib", "purelib", "scripts")]
    installed += [f"{Path.home()}/.{name}/" for name in ("cache", "config", "keras", "triton", "nv")]
    return (*_SYSTEM, *installed, f"{Path(__file__).parents[1]}/")


def is_installed(path: Path) -> bool:
    """It belongs to the system, to a library or to a cache."""
    return f"{path}/".startswith(_not_the_users()) or bool(_PACKAGED.search(str(path)))


def _is_users(path: Path, folders: bool = False) -> bool:
    if is_installed(path):
        return False
    return path.is_file() or (folders and path.is_dir() and len(path.parts) > 2)


def _words(program: Sequence[str]) -> Iterator[str]:
    """A word may be a line of shell, and a path may follow an equals sign."""
    for word in program:
        parts = [word]
        with suppress(ValueError):
            lexer = shlex.shlex(word, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            parts += lexer
        yield from filter(None, {*parts, *(each for part in parts for each in re.split("[=,]", part))})


def _written_since(path: Path, began: float) -> bool:
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in [".", *names])
    own = (each for each in inside if "__pycache__" not in each.parts and each != path)
    files = itertools.islice(own, 10 * _MOST_FILES) if path.is_dir() else [path]
    return any(each.lstat().st_mtime >= began - 0.01 for each in files if not each.is_dir())  # a clock tick


def _with_imports(script: Path) -> set[Path]:
    """A Python script, and the modules beside it that it imports. Its process cannot be watched."""
    found, waiting = {script}, [script] if script.suffix == ".py" else []
    while waiting and len(found) < _MOST_FILES:
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            for node in ast.walk(ast.parse((path := waiting.pop()).read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
                    root = path.parents[level - 1] if level else script.parent
                    for parts in (f"{package}.{alias.name}".strip(".").split(".") for alias in node.names):
                        stems = [root.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                        files = {
                            file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))
                        }
                        waiting += (new := {file for file in files if file.is_file()} - found)
                        found |= new
    return found
