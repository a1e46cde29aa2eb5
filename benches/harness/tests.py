"""From the root: `PYTHONPATH=benches python3 -m unittest harness.tests`."""

import tempfile
import unittest
from pathlib import Path

from . import pages, results
from .ratios import steps, times_better, verdicts
from .results import Aim, Case, Count, Part, Run


def runs(near: float | None, far: float | None = None, nears: int = 3) -> list[Run]:
    return ([Run(near, 80, 90)] * nears if near else []) + ([Run(far, 300, 320)] * (5 - nears) if far else [])


def part(*cases: Case) -> Part:
    return Part("machine", "commit", "date", 5, 0.04, False, list(cases), [Count("send", 101, 100)])


class Ratios(unittest.TestCase):
    def test_the_placement_of_the_cpus_does_not_count(self) -> None:
        ours, theirs = runs(100, 400, nears=1), runs(200, 800, nears=4)
        self.assertEqual(times_better(ours, theirs, "ns").median, 2)
        self.assertEqual(times_better(ours, theirs, "GB/s").median, 0.5)

    def test_a_ratio_without_pairs_says_so(self) -> None:
        self.assertIn("unpaired", pages.spread(times_better(runs(100), runs(None, 400), "ns")))

    def test_a_rival_counts_at_its_best(self) -> None:
        sides = {"ours": runs(100), "plain": runs(300), "tuned": runs(110), "worse": runs(400)}
        [verdict] = verdicts(Case("lat/8", "ns", [Aim("ours", "rival", ["plain", "tuned", "worse"], 2)], None, sides))
        self.assertEqual((verdict.way, verdict.is_met), ("tuned", False))

    def test_nearing_the_limit_is_enough_unless_the_rival_is_ahead(self) -> None:
        for rival, limit, is_met in [(100, 90, True), (100, 80, False), (90, 90, False)]:
            sides = {"ours": runs(100), "rival": runs(rival), "limit": runs(limit)}
            [verdict] = verdicts(Case("lat/8", "ns", [Aim("ours", "rival", ["rival"], 2, 0.85)], "limit", sides))
            self.assertEqual(verdict.is_met, is_met)

    def test_a_step_is_found_in_either_direction(self) -> None:
        times = {16: 100, 32: 190, 40: 400, 64: 410, 72: 200, 144: 200}
        for unit in ("ns", "GB/s"):
            cases = [
                Case(f"test/{size}", unit, [], None, {"ours": runs(ns if unit == "ns" else size / ns)})
                for size, ns in times.items()
            ]
            self.assertEqual([long.size for _, long, _ in steps(cases, "ours")], [40, 72])


class Files(unittest.TestCase):
    def setUp(self) -> None:
        self.file = Path(self.enterContext(tempfile.TemporaryDirectory()), "file")
        aims = [Aim("ours", "rival", ["rival"], 2)]
        self.slow = Case("lat/8", "ns", aims, None, {"ours": runs(100), "rival": runs(150)})
        self.failed = Case("lat/16", "ns", aims, None, {"rival": runs(150)}, {"ours": 'said {"name": 1}'})

    def test_a_part_replaces_only_itself(self) -> None:
        for name, case in [("one", self.slow), ("other", self.slow), ("one", self.failed)]:
            results.merge(self.file, name, part(case))
        self.assertEqual(results.read(self.file), {"one": part(self.failed), "other": part(self.slow)})

    def test_another_version_is_refused(self) -> None:
        self.file.write_text('{"version": 2}')
        self.assertRaisesRegex(SystemExit, "version 2", results.read, self.file)

    def test_a_page_lists_what_falls_short_and_keeps_its_own_text(self) -> None:
        self.file.write_text("Before.\n<!-- begin shortfalls -->\nStale.\n<!-- end -->\nAfter.\n")
        pages.rewrite(self.file, pages.blocks({"rings": part(self.slow, self.failed)}))
        self.assertEqual(
            list(filter(None, self.file.read_text().splitlines())),
            [
                "Before.",
                "<!-- begin shortfalls -->",
                "- rings: `lat/8` against rival: ours 1.50 (aim 2).",
                "- rings: send: 101 instructions (aim 100).",
                "- rings: `lat/16` has no figure from ours.",
                "<!-- end -->",
                "After.",
            ],
        )
