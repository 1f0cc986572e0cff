"""What a launch depends on that is in neither its command nor its files: variables and software versions."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from mpibench.base.fingerprints import fingerprint
from mpibench.base.redaction import placeholder, reveal
from mpibench.base.secret_forms import names_credential
from mpibench.base.whole_files import replace_whole
from mpibench.config.identity import Identity
from mpibench.errors import BadInput
from mpibench.results.hdf5 import read_result, read_run
from mpibench.results.variables import NEUTRAL_VARIABLES, relevant_environment
from mpibench.sweep.run.launch import Launch

_SUFFIX = ".conditions"
_FRAMEWORKS = {"torch": ["torch"], "tensorflow": ["tensorflow", "tensorflow-cpu", "keras"]}
_LIBRARIES = ["horovod", "mpi4py", "numpy", "transformers", "timm", "accelerate", "lightning", "deepspeed"]
_LIBRARIES += ["pytorch_lightning", "torchvision", "datasets", "triton", "flash_attn", "nvidia-nccl-cu12"]
# Other set-up lines may copy data or start services, and so are not run for a mere look.
_CHOOSES_SOFTWARE = re.compile(
    r"(source|\.|module|ml|export|unset|spack (load|env)|\w+ (de)?activate)( .*)?|eval .*(hook|init|spack).*"
)
_PROBE_SECONDS = 120
# For the target's own Python, which may have another version of mpibench.
_PROBE = """
import contextlib, importlib.metadata, json, platform, re, sys
found = {"python": platform.python_version()}
for name in sys.argv[1:]:
    with contextlib.suppress(ImportError):
        found[name] = importlib.metadata.version(name)
with contextlib.suppress(Exception):
    import mpi4py
    mpi4py.rc.initialize = False
    from mpi4py import MPI
    found["mpi"] = " ".join(re.split("[,\\n\\0]", MPI.Get_library_version())[0].split())
print(json.dumps(found))
"""


class Conditions(msgspec.Struct, frozen=True):
    variables: dict[str, str]  # of the sweep's own shell
    software: dict[str, str]
    # A keyed hash of every variable, as only the result tells which of them a script asks for.
    hashes: dict[str, str] | None = None


def record_conditions(launch: Launch) -> None:
    conditions = _present(launch)
    if launch.point.program.is_watched:
        hashes = {name: _hash(name) for name in os.environ if not names_credential(name)}
        conditions = msgspec.structs.replace(conditions, hashes=hashes)
    replace_whole(launch.file(_SUFFIX), json.dumps(msgspec.to_builtins(conditions)))


def _hash(variable: str) -> str:
    return placeholder(os.environ[variable])[-8:] if variable in os.environ else ""


def changed_condition(launch: Launch) -> str | None:
    """Names one that was different when the launch was started."""
    now = _present(launch)
    if not (then := _recorded(launch, now)):
        return None
    if names := Identity(_telling(then.variables)).changes_in(Identity(now.variables)):
        return f"The variable {min(names)}"
    with suppress(BadInput):  # it has no result
        asked = read_run(launch.result).script_variables if then.hashes else {}
        for name in sorted(asked.keys() - launch.point.environment.keys()):
            if then.hashes and then.hashes.get(name, "") != _hash(name):
                return f"The variable {name}"
    if names := Identity(then.software).conflicts_with(Identity(now.software)):
        return f"The version of {min(names)}"
    return None


def _recorded(launch: Launch, now: Conditions) -> Conditions | None:
    with suppress(OSError, msgspec.DecodeError, ValueError):
        return msgspec.convert(json.loads(launch.file(_SUFFIX).read_bytes()), Conditions)
    with suppress(BadInput):  # earlier releases kept only the result, which has the launcher's variables too
        result = read_result(launch.result)
        variables = {name: value for name, value in result.environment.items() if name in now.variables}
        return Conditions(variables, {} if launch.point.target.wrapper else dict(result.software))
    return None


def _present(launch: Launch) -> Conditions:
    point, target = launch.point, launch.point.target
    variables = {
        name: value
        for name, value in _variables(tuple(os.environ.items())).items()
        if name not in point.environment
    }
    frameworks = _FRAMEWORKS.get(point.options.get("framework", "torch"), [])
    if point.program.is_users_own:
        frameworks = [name for names in _FRAMEWORKS.values() for name in names]
    if target.wrapper:  # the software is in a container's image, which may not run here
        images = (word for word in target.wrapper if os.path.isfile(word))  # noqa: PTH113 (never raises)
        return Conditions(variables, {image: _image(image) for image in images})
    commands = (each.strip() for line in target.setup for each in re.split(r"&&|;|\n", line))
    lines = [reveal(each) for each in commands if _CHOOSES_SOFTWARE.fullmatch(each)]
    lines += [shlex.join(["module", "load", *target.modules])] if target.modules else []
    return Conditions(variables, _versions(target.python or sys.executable, tuple(lines), tuple(frameworks)))


@cache
def _variables(environment: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return _telling(relevant_environment(dict(environment)))


def _telling(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not NEUTRAL_VARIABLES.match(name)}


@cache
def _image(name: str) -> str:
    return fingerprint(Path(name)) or ""


@cache
def _versions(python: str, setup: tuple[str, ...], frameworks: tuple[str, ...]) -> dict[str, str]:
    """Empty if they cannot be seen from here."""
    probe = shlex.join([python, "-P", "-c", _PROBE, *frameworks, *_LIBRARIES])
    lines = [f"{{ {line}\n}} || exit" for line in setup]
    shell = ["bash", *["--login"] * bool(setup), "-c", "\n".join([*lines, probe])]
    with suppress(subprocess.SubprocessError, ValueError, IndexError):
        done = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS)
        return dict(json.loads(done.stdout.splitlines()[-1]))
    return {}
