"""Runs the `gpu` tests and the GPU benchmark for at most eight minutes. The next call goes on from there."""

import argparse
import hashlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu.running import ROOT, STOPPING_SECONDS, Part, run_part
from mpibench.base.processes import RUN_ANYWHERE, search_path
from mpibench.base.whole_files import replace_whole

# The most valuable come first.
PARTS = (
    "machine",
    "exchanges",
    "resnet50",
    "gpt",
    "transformers",
    "phases",
    "two-ranks",
    "tests",
    "plans",
    "recording",
    "defaults",
)
_FIRST_TESTS = "test_streams or (torch and cpus_loss_curve) or sharded_training or large_step"
_TESTS = {"exchanges": _FIRST_TESTS, "tests": f"not ({_FIRST_TESTS})"}
_UNFINISHED = 3  # the exit code, as of a training that can be resumed
_OF_LAUNCHERS = ("SLURM_", "PMI_", "PMIX_", "PBS_", "LSB_", "FLUX_", "PALS_")


def command_for(name: str, rehearsal: bool) -> list[str]:
    if name in _TESTS:
        plugins = ["-p", "no:cacheprovider", "-p", "benchmarks.gpu.pytest_plugin"]
        return [sys.executable, "-m", "pytest", "tests/gpu", "-m", "gpu", "-k", _TESTS[name], *plugins]
    return [sys.executable, "-m", "benchmarks.gpu.parts", name, *["--small"] * rehearsal]


def environment_for(rehearsal: bool) -> dict[str, str]:
    """Each part starts MPI by itself on this node, whatever job or step it is in."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_OF_LAUNCHERS)}
    environment = RUN_ANYWHERE | own | {"PATH": search_path()}
    environment.pop("CI", None)  # under which a missing Horovod or TensorFlow would fail its tests
    if rehearsal:
        folders = [str(ROOT / "tests/support/site"), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        environment.setdefault("SIMULATED_GPUS", "1")
    return environment


def source_digest() -> str:
    digest = hashlib.sha256()
    for folder in ("mpibench", "models", "benchmarks", "tests/gpu", "tests/support"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def new_part(source: str) -> Part:
    return {"outcome": "out of time", "seconds": 0, "complete": False, "source": source, "rows": []}


def earlier_parts(output: Path, machine: Part) -> dict[str, Part]:
    """Returns the parts in the file if they are of this machine. Any other file is moved aside."""
    if not output.is_file() or not output.stat().st_size:
        return {}
    try:
        parts: dict[str, Part] = json.loads(output.read_text())["parts"]
        if parts["machine"]["rows"] == machine["rows"]:
            return parts
    except (ValueError, KeyError, TypeError):
        pass
    aside = output.with_name(f"{output.name}.{output.stat().st_mtime_ns}")
    output.rename(aside)
    print(f"{output} is not of this machine and software. It is now {aside}.")
    return {}


def show(name: str, part: Part) -> None:
    print(f"{name}: {part['outcome']} in {part['seconds']:.0f} s")
    for row in part["rows"]:
        cells = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in row.items()
            if key != "case" or "test" not in row
        )
        print("  " + ", ".join(cells).partition("\n")[0])
    print(part.get("log", "")[-1500:], flush=True)


def conclude(parts: dict[str, Part], output: Path, rehearsal: bool) -> int:
    problems = [f"{name} (failed)" for name, part in parts.items() if part["outcome"] == "failed"]
    rows = [] if rehearsal else [row for part in parts.values() for row in part["rows"]]
    problems += [f"missed {row['target']}" for row in rows if row.get("met") is False]
    left = [name for name, part in parts.items() if not (part["complete"] or "log" in part)]
    verdict = "Nothing has failed so far" if left else "All passed"
    print(f"{'; '.join(problems) or verdict}. The results are in {output}.")
    if left:
        print(f"The time is up. Run the same command again to go on with {', '.join(left)}.")
    if problems:
        return 1
    return _UNFINISHED if left else 0


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=480, help="the time limit of this call")
    parser.add_argument(
        "--rehearse", action="store_true", help="on a simulated GPU; its figures mean nothing"
    )
    parser.add_argument("--spent-seconds", type=float, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}")
    if "tests" in arguments.parts:
        arguments.parts.append("exchanges")
    return arguments


def main(words: list[str]) -> int:
    arguments = parse(words)
    output, rehearsal = arguments.output, arguments.rehearse
    deadline = time.monotonic() + arguments.seconds - arguments.spent_seconds - 2 * STOPPING_SECONDS
    environment, source = environment_for(rehearsal), source_digest()

    machine = new_part(source)
    run_part(command_for("machine", rehearsal), environment, machine, deadline, lambda: None)
    show("machine", machine)
    parts = earlier_parts(output, machine) | {"machine": machine}

    def save() -> None:
        seconds = round(sum(part["seconds"] for part in parts.values()))
        results: dict[str, Any] = {"rehearsal": rehearsal, "seconds": seconds, "parts": parts}
        replace_whole(output, json.dumps(results, indent=1))

    save()
    chosen = {"machine": machine}
    if machine["outcome"] != "ok":
        return conclude(chosen, output, rehearsal)
    for name in PARTS[1:]:
        if arguments.parts and name not in arguments.parts:
            continue
        is_current = name in parts and parts[name]["source"] == source
        chosen[name] = parts[name] if is_current else new_part(source)
        if time.monotonic() < deadline:
            parts[name] = chosen[name]
            run_part(command_for(name, rehearsal), environment, parts[name], deadline, save)
            show(name, parts[name])
    return conclude(chosen, output, rehearsal)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
