"""List the data sets, or download one. Training itself never touches the network."""

from collections.abc import Sequence

from mpibench.arguments import Parser


def main(argv: Sequence[str]) -> int:
    parser = Parser("mpibench data", __doc__)
    parser.add_argument("action", nargs="?", choices=["list", "fetch"], default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="the data sets to fetch")
    parser.add_argument(
        "--data-dir", metavar="DIR", help="fetch into DIR/NAME (default: $MPIBENCH_DATA, or the cache)"
    )
    parser.add_argument("--mirror", metavar="URL", help="a folder on a web server that holds the same files")
    parser.add_argument("--json", action="store_true", help="print the list as one JSON object")
    arguments = parser.parse(argv)
    if (arguments.action == "fetch") != bool(arguments.names):
        parser.error("name the data sets to fetch, as in `mpibench data fetch mnist`")

    if arguments.action == "list":
        _list(arguments.json)
    else:
        from mpibench.data.fetch import fetch

        for name in arguments.names:
            print(f"{name} is in {fetch(name, arguments.data_dir, arguments.mirror)}", flush=True)
    return 0


def _list(as_json: bool) -> None:
    from mpibench.data.catalogue import SOURCES, default_folder
    from mpibench.report import text
    from mpibench.report.content import Column, Table, text_column

    rows = [
        {"dataset": "synthetic", "kind": "any", "fetchable": False, "summary": "seeded, of the model's shape"}
    ]
    rows += [
        {"dataset": name, "kind": source.kind, "fetchable": bool(source.url), "summary": source.summary}
        for name, source in SOURCES.items()
    ]
    if as_json:
        text.print_json({"datasets": rows})
        return
    fetchable = Column("fetchable", "fetch", lambda yes: "yes" if yes else "", numeric=False)
    columns = [
        text_column("dataset", "name"),
        text_column("kind", "kind"),
        fetchable,
        text_column("summary", ""),
    ]
    text.print_table(Table("datasets", "Data sets", columns, rows, [f"Downloads go to {default_folder()}."]))
