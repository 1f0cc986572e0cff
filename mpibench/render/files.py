"""Writes what a report makes."""

from pathlib import Path

from mpibench.errors import BadInput

FORMATS = ("png", "svg", "pdf", "md", "tex", "csv")


def write_file(path: Path, content: str | bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def link_file(path: Path, neighbour: str) -> None:
    """Another name for a file in the same folder. Where the file system has no links, it is a copy."""
    try:
        path.unlink(missing_ok=True)
        path.symlink_to(neighbour)
    except OSError:
        write_file(path, path.with_name(neighbour).read_bytes())
