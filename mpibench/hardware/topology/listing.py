"""Reads a saved topology: NVIDIA's or AMD's listing as people paste it, or `mpibench topology --json`."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mpibench.base.user_files import check_numbers, read_text
from mpibench.config.links import SELF, link_class
from mpibench.errors import BadInput
from mpibench.hardware.topology import amd_listing
from mpibench.hardware.topology.node import Device, Topology

MOST_DEVICES = 256
_MOST_MATRICES = 100

# A colour code, or what terminals, logs and web pages leave of its escape character.
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\e|\\033|\\x1b|\\u001b|#033|ESC|[␛←\ufffd?])?\[[\d;]{1,20}m")
_FIRST_ROW = re.compile(r"\bGPU0\s+X(?!\S)", re.IGNORECASE)
_COLUMNS = re.compile(r"CPU\s*Affinity|NUMA\s*Affinity|GPU\s*NUMA\s*ID", re.IGNORECASE)
# A web page may drop the tabs of the header, whose names no spaces pad.
_FUSED_HEADER = re.compile(r"\bGPU0(?=GPU1|NIC0|mlx|CPU).*")
_FUSED_NAME = re.compile(r"(?:GPU|NIC)\d|mlx\d_|CPU Affinity|NUMA Affinity|GPU NUMA ID")
_NUMBERS = re.compile(r"\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*")
_PEER_STATUSES = {"OK", "NS", "CNS", "GNS", "TNS", "DR", "U"}
_AGAIN = "Save it with `nvidia-smi topo -m > FILE`."


def read_topology(path: Path) -> Topology:
    text = check_numbers(read_text(path), path)
    try:
        return _from_json(text, str(path)) if text.lstrip()[:1] == "{" else parse_listing(text, str(path))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def parse_listing(text: str, source: str) -> Topology:
    text = _COLOUR.sub("", text)
    text = re.sub(r"[^\S\t\n]|[|*`]", " ", text)  # no-break spaces, and Markdown
    text = _FUSED_HEADER.sub(lambda header: _FUSED_NAME.sub(r" \g<0>", header[0]), text)
    # Blank lines and a table's rules say nothing.
    lines = [line for line in text.splitlines(keepends=True) if re.search(r"[A-Za-z]", line)]
    starts = [n for n, line in enumerate(lines) if _FIRST_ROW.search(line)]
    if len(starts) > _MOST_MATRICES:
        raise BadInput(f"it holds more than {_MOST_MATRICES} matrices. Keep only one node's matrix.")
    cards = dict(re.findall(r"\b(NIC\d+): *(\S+)", text))
    found, errors = set(), []
    for start in starts:
        try:
            found.add(_matrix(lines[start - 1] if start else "", lines[start:], cards, source))
        except _OtherTable as error:  # `topo -p2p` is often pasted beside it
            errors.append(error)
    if found:
        return _only(found)
    if amd_listing.is_amds(lines):
        return _checked(_only(amd_listing.amd_tables(lines, source, MOST_DEVICES)), amd_listing.AGAIN)
    if errors:
        raise errors[0]
    raise BadInput(f"no matrix was found: no row begins `GPU0 X`. {_AGAIN} AMD's is `amd-smi topology`.")


def _only(found: set[Topology]) -> Topology:
    if len(found) > 1:
        raise BadInput(f"it holds {len(found)} different matrices. Keep only one node's matrix.")
    return found.pop()


class _OtherTable(BadInput):
    pass


def _matrix(header: str, rows: Sequence[str], cards: dict[str, str], source: str) -> Topology:
    if not (first := re.search(r"\bGPU0\b", header, re.IGNORECASE)):
        raise BadInput(f"the matrix is cut off: its header line is missing. {_AGAIN}")
    columns = list(_COLUMNS.finditer(header, first.start()))
    words = _words(header, first.start(), columns[0].start() if columns else len(header))
    names = [word[0].upper() if _is_gpu(word[0]) else word[0] for word in words]
    if len(names) > MOST_DEVICES:
        raise BadInput(f"the matrix has {len(names)} columns, and the limit is {MOST_DEVICES}.")
    devices, links = [], []
    for name, row in zip(names, itertools.chain(rows, itertools.repeat("")), strict=False):
        # What precedes the name is a quote mark, or a log's or a launcher's prefix.
        named = re.search(rf"(?<!\w){re.escape(name)}(?!\S)", row, re.IGNORECASE)
        cells = _words(row, named.end(), len(row)) if named else []
        labels = [cell[0].upper() for cell in cells[: len(names)]]
        if SELF not in labels and not any(map(link_class, labels)):
            raise BadInput(
                f"the matrix is cut off: the header names {name}, but its row is missing. {_AGAIN}"
            )
        _check_row(name, [cell[0].upper() for cell in cells], names)
        links.append(tuple(labels))
        if _is_gpu(name):
            values = _affinities(name, cells[len(names) - 1], words[-1], columns)
            devices.append(Device(name, "gpu", values.get("C"), values.get("N")))
        else:
            devices.append(Device(name, "nic", model=cards.get(name)))
    return _checked(Topology(source, tuple(devices), tuple(links)))


def _words(line: str, start: int, end: int) -> list[re.Match[str]]:
    return list(re.compile(r"(?:,[ ](?=\d)|\S)+").finditer(line, start, end))  # a CPU list may have `, `


def _is_gpu(name: str) -> bool:
    return bool(re.fullmatch(r"GPU\d+", name, re.IGNORECASE))


def _check_row(name: str, cells: Sequence[str], names: Sequence[str]) -> None:
    if _PEER_STATUSES & set(cells[: len(names)]):
        raise _OtherTable(f"this is peer-to-peer status (`topo -p2p`), which names no links. {_AGAIN}")
    labels = list(itertools.takewhile(lambda cell: cell == SELF or link_class(cell), cells))
    following = cells[len(labels)] if len(labels) < len(cells) else ""
    if len(labels) < len(names) and following[:1].isalpha() and following != "N/A" and following != cells[-1]:
        raise BadInput(f"the row of {name} has the unknown link '{following[:40]}'. {_AGAIN}")
    if len(labels) != len(names):
        cause = (
            "it is cut off, wrapped or has an empty cell"
            if len(labels) < len(names)
            else "the header is cut off"
        )
        raise BadInput(
            f"the row of {name} has {len(labels)} links for the header's {len(names)} devices, so {cause}. "
            f"{_AGAIN}"
        )


def _affinities(
    name: str, last_link: re.Match[str], last_name: re.Match[str], columns: Sequence[re.Match[str]]
) -> dict[str, str]:
    """The cells after a row's links, by the first letter of their column."""
    row = last_link.string
    words = _words(row, last_link.end(), len(row))[: len(columns)]
    cells = list(itertools.takewhile(lambda word: word[0][0].isdigit() or word[0].upper() == "N/A", words))
    values = [cell[0].replace(" ", "").upper() for cell in cells]
    broken = any(value != "N/A" and not _NUMBERS.fullmatch(value) for value in values)
    if broken or (len(words) < len(columns) and not row.endswith("\n") and not row.rstrip().endswith("N/A")):
        raise BadInput(f"the row of {name} is cut off in its affinities. {_AGAIN}")
    keys = [column[0][0].upper() for column in columns]
    if cells and len(cells) < len(columns):
        # A cell is empty, and the others must not move up into it.
        if not _is_under(cells[0], last_link, columns[0], last_name):
            keys = keys[len(keys) - len(cells) :]
        elif len(keys) > 2:
            keys = keys[:1]  # which of the others is empty is anyone's guess
    return {key: value for key, value in zip(keys, values, strict=False) if value != "N/A"}


def _is_under(
    cell: re.Match[str], last_link: re.Match[str], column: re.Match[str], last_name: re.Match[str]
) -> bool:
    """Returns whether a cell follows its row's last link as the column follows the header's last device."""
    gap, header_gap = (a.string[b.end() : a.start()] for a, b in ((cell, last_link), (column, last_name)))
    if "\t" in gap:
        return gap.count("\t") == header_gap.count("\t")
    if len(header_gap) == 1:  # the spacing is lost; drivers leave only the first of these columns empty
        return False
    if last_link[0].upper() == SELF:  # which nvidia-smi pads with a space on each side
        return len(gap) - len(header_gap) in (0, 1, len(last_name[0]) - 2, len(last_name[0]) - 1)
    return len(gap) - len(header_gap) in (0, len(last_name[0]) - len(last_link[0]))


def _from_json(text: str, source: str) -> Topology:
    try:
        topology = msgspec.json.decode(text, type=Topology)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"it is not the whole output of `mpibench topology --json`: {error}.") from None
    size = len(topology.devices)
    if size > MOST_DEVICES or [len(row) for row in topology.device_links] != [size] * size:
        raise BadInput(f"device_links must be square, with a row for each of at most {MOST_DEVICES} devices.")
    if any(gpu.cpu_affinity and not _NUMBERS.fullmatch(gpu.cpu_affinity) for gpu in topology.gpus):
        raise BadInput("cpu_affinity must be a list of CPUs, such as 0-11,24-35.")
    return _checked(msgspec.structs.replace(topology, source=source))


def _checked(topology: Topology, again: str = _AGAIN) -> Topology:
    names, links = [device.name for device in topology.devices], topology.device_links
    if names[: len(topology.gpus)] != [f"GPU{n}" for n in range(len(topology.gpus))]:
        raise BadInput(f"the matrix must begin with GPU0, GPU1 and so on, with none left out. {again}")
    for a, b in itertools.combinations_with_replacement(range(len(names)), 2):
        if (links[a][b] != SELF) if a == b else not link_class(links[a][b]):
            raise BadInput(f"{names[a]} to {names[b]} cannot be '{links[a][b]}'. {again}")
        if links[a][b] != links[b][a] and {links[a][b], links[b][a]} != {"SOC", "SYS"}:
            raise BadInput(
                f"the matrix is asymmetric: {names[a]} to {names[b]} is {links[a][b]}, "
                f"but {names[b]} to {names[a]} is {links[b][a]}. {again}"
            )
    return topology
