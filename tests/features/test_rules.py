"""Any rules for errors, gaps and limits give sound features or a message."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from armillary.features import FeatureOptions, Features
from armillary.features.extractor import Extractor
from armillary.features.resolve import resolve
from armillary.features.schema import Schema
from mutations import WORDS, examples, mutated, result_or_refusal
from surveying import catalogue

SCHEMA = Schema.of(
    catalogue(
        m_a=np.array([20.5, 99, np.nan, -99], np.float32),
        m_b=np.array([1, 2, 99, 4], np.int8),
        e_a=np.array([0.1, 25, 0, np.nan]),
        e_b=np.array([1, 2, 3, 2**64 - 1], np.uint64),
        l_a=np.array(["", "<", "", ""], object),
        day=np.arange(4).astype("M8[s]"),
        flux=np.arange(8.0).reshape(4, 2),
        ivar=np.arange(8.0).reshape(4, 2),
    )
)
SOUND = {
    "features": ["m_*", "flux", "m_a - flux[1]"],
    "exclude": ["flux[0]"],
    "errors": ["m_*=e_*"],
    "ivar": ["flux=ivar"],
    "error_floor": ["m_a=5%"],
    "missing": ["m_*=-99"],
    "undetected": ["m_*=99"],
    "limit_flags": ["m_*=l_*"],
    "limit": ["m_*>e_*"],
    "transforms": ["flux=asinh"],
}
NAMES = st.sampled_from([*SCHEMA.variables, "flux[1]", "none", "<>", "><", "<", "`"])


def check_features(given):
    features = resolve(FeatureOptions(**given), SCHEMA)
    extractor = Extractor(features, SCHEMA)
    block = extractor.features(extractor.arrays(SCHEMA))
    assert block.values.shape == (4, len(features))
    assert block.errors is None or ((block.errors >= 0) & (block.errors < np.inf)).all()
    assert block.limits is None or np.isin(block.limits, (-1, 0, 1)).all()
    assert Features.from_dict(features.to_dict()).names == features.names


def test_the_rules_are_sound():
    check_features(SOUND)


@examples(4)
@given(st.sampled_from(list(SOUND)), st.booleans(), st.data())
def test_a_damaged_rule(option, is_added, data):
    rule = data.draw(mutated(data.draw(st.sampled_from(SOUND[option])), NAMES | WORDS))
    with result_or_refusal():
        check_features(SOUND | {option: [*SOUND[option] * is_added, rule]})


@pytest.mark.parametrize(
    "where",
    [
        "m_a" + " in (1, 2)" * 60,
        "(0 < " * 60 + "m_a" + " < 1)" * 60,
        f"(m_a in {list(range(8000))}) in {list(range(8000))}",
        "(" * 40 + "m_a" + ("+1" * 90 + ")") * 40 + " > 0",
    ],
    ids=["lists", "chains", "squares", "sums"],
)
def test_an_expression_that_unfolds_vastly_is_refused(where):
    with pytest.raises(ValueError, match="at most"):
        resolve(FeatureOptions(features="m_a", where=where), SCHEMA)
