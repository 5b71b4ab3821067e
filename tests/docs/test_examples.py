"""Every example in the README and the topic pages runs."""

import pytest

from docs.pages import Skimmer, examples, parse
from docs.shelf import Shelf
from processes import ROOT

# tests/test_surveys.py runs the commands of surveys.md.
PAGES = [
    str(page.relative_to(ROOT))
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if page.name != "surveys.md" and examples(page)
]


@pytest.fixture(scope="module")
def shelf(data, tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("shelf"), data)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(page, shelf, desk):
    Skimmer(shelf).follow(page)


def test_a_command_that_is_only_parsed_must_still_be_real():
    parse(["fit", "gtm", "sky.zarr", "-o", "map.zarr", "--gpu"])
    with pytest.raises(Exception, match="--cuda"):
        parse(["fit", "gtm", "sky.zarr", "-o", "map.zarr", "--cuda"])
