from tests.helpers import ROOT
from tests.mutants import MUTANTS


def test_every_planted_bug_still_has_its_place_and_its_tests():
    def is_current(file, right, wrong, selection):
        source, tests = ROOT / "jaxcnn" / file, ROOT / "tests" / selection.split()[0]
        return source.exists() and tests.exists() and right in source.read_text("utf-8")

    assert [mutant for mutant in MUTANTS if not is_current(*mutant)] == []
