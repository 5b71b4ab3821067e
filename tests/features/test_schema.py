from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from armillary.features.schema import fill, glob_matcher


@settings(max_examples=500)
@given(
    st.text("ab.\\*?", max_size=6).filter(lambda text: "**" not in text),
    st.text("ab.\\", max_size=7),
)
def test_globs_match_as_in_the_shell_and_their_wildcards_rebuild_the_name(pattern, name):
    match = glob_matcher(pattern)(name)
    assert bool(match) == fnmatchcase(name, pattern)
    assert not match or fill(pattern, match.groups()) == name


def test_many_stars_do_not_take_forever():
    assert not glob_matcher("*a" * 30 + "b")("a" * 100)
