"""What the studies say of some runs."""

from mpibench import api


def rows(runs, table, *keys, **options):
    found = api.report(runs, **options).tables[table]
    return [tuple(row[key] for key in keys) for row in found] if keys else found


def findings(runs, **options):
    return " ".join(api.report(runs, **options).findings)
