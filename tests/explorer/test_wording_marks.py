"""The rules behind the marks, which need no model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nla_megatron.evaluation.wording import located_details, shares

PARTS = ['"', "'", "“", "”", " Ann", " New York", "a ", ". ", "\n", "1", "2) ", "3,000", ":", "😀"]


@given(st.lists(st.sampled_from(PARTS), max_size=16).map("".join))
def test_each_detail_is_found_where_it_is_said_to_be(explanation):
    for span, detail in located_details(explanation, ""):
        # A name that runs into a quotation ends in that quotation's stand-in.
        assert explanation[span.start : span.stop].startswith(detail.text.removesuffix("_"))


def test_a_repeated_name_is_found_at_each_place_but_not_inside_a_quotation():
    found = located_details('1. It is Ann: so "Ann 5" is Ann. It is Ann, 5', "Ann")
    assert sorted(span.start for span, _ in found) == [9, 18, 28, 39, 44]


@pytest.mark.parametrize(
    ("sample", "sentence", "is_shared"),
    [
        ("The recipe calls for butter.", "A recipe that needs butter.", True),
        ("It is of the one in a way.", "It is the end of a recipe.", False),
        ("A tall tower opened in Rome.", "A tall tower opened in Paris.", False),
        ("A tall tower opened in 1889.", "A tall tower opened in 1923.", False),
        ("这是一座塔", "一座塔", True),
        ("Anything.", "…", False),
    ],
)
def test_a_claim_is_shared_by_its_details_and_half_of_its_longer_words(sample, sentence, is_shared):
    assert shares(sample, sentence) == is_shared
