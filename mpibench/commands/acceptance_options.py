"""The options with which `comm` and `doctor` judge a link."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from mpibench.config.arguments import Parser
from mpibench.config.comm import SITE_PROFILE


def add_acceptance_options(parser: Parser, strict: str) -> None:
    text = "the bandwidth to expect, such as 100Gbit, or an earlier result or output of nccl-tests"
    parser.option("--expect", "X", text)
    text = "a site profile that has the bandwidth to expect"
    parser.option("--site", "FILE", text, default=os.environ.get("MPIBENCH_SITE"))
    # A sweep passes its target's bandwidth as --expect. This says that it is a profile's, and so of one card.
    parser.switch("--expect-of-site", argparse.SUPPRESS)
    parser.switch("--strict", strict)


def acceptance_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns fields of CommSettings. Only the ranks know which of a profile's two bandwidths applies."""
    expected: tuple[str | None, ...] = given["expect"], given["expect"]
    if given["site"] and not given["expect"]:
        from mpibench.schedulers.site import find_site

        target = find_site(given["site"], {}).default
        expected = target.expected_node_bandwidth, target.expected_bandwidth
    source = "--expect" if given["expect"] and not given["expect_of_site"] else SITE_PROFILE
    return {"expected": expected, "expected_from": source, "strict": given["strict"]}
