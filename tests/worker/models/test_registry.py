from support import ROOT
from support.families import table


def test_the_docs_table_is_that_of_the_registry_and_these_tests():
    assert table() in (ROOT / "docs" / "models.md").read_text()
