import json

import pytest

from mpibench.cli import main
from tests.support.runs import save


@pytest.fixture
def advise(tmp_path, capsys):
    """Over planted runs, or the text of a timing table. Returns the JSON, with `words`; or the error."""

    def advising(given, *flags):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        save(folder, *([] if isinstance(given, str) else given))
        if isinstance(given, str):
            (folder / "t.csv").write_text(given)
        code = main(["advise", str(folder), "--json", *map(str, flags)])
        out, err = capsys.readouterr()
        if code:
            return err
        found = json.loads(out)
        return found | {"words": " ".join(row["finding"] for row in found["findings"])}

    return advising
