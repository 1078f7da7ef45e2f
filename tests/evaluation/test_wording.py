import pytest
from hypothesis import given
from hypothesis import strategies as st

from nla_megatron.evaluation.reconstructing import edits_of
from nla_megatron.evaluation.wording import copied_words, details_of, quote_of, sentences_of
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXT = "In 1889 the Eiffel Tower opened. It weighs 7,300 tonnes, and isn't made of"


@pytest.mark.parametrize(
    ("explanation", "verdicts"),
    [
        ("The text is about a tower.", {}),
        ("About the Eiffel Tower in New York.", {"Eiffel Tower": "s", "New York": "u"}),
        ("It says 7300, not 188 or 1,889.", {"7300": "s", "188": "u", "1,889": "s"}),
        ('It ends in "Isn’t made of", not "was made".', {"Isn’t made of": "s", "was made": "u"}),
        ("It's the author's 'eiffel … opened' line", {"eiffel … opened": "s"}),
        ('Next comes "made of steel", from Lorraine.', {"made of steel": "p", "Lorraine": "p"}),
        ("1. Topic: Buildings\n2) Tone: Plain. Dry, I think.", {}),
    ],
)
def test_names_numbers_and_quotations_are_looked_up_in_the_text(explanation, verdicts):
    details = details_of(explanation, TEXT, " steel from Lorraine")
    assert {detail.text: detail.verdict[0] for detail in details} == verdicts


@pytest.mark.parametrize(
    ("explanation", "counts"),
    [("so The Eiffel tower, opened then", (4, 6)), ("tower the opened", (0, 3)), ("", (0, 0))],
)
def test_words_count_as_copied_in_runs_of_three(explanation, counts):
    assert copied_words(explanation, TEXT) == counts


def test_an_abbreviation_or_a_decimal_ends_no_sentence():
    text = "Dr. J. Smith paid 3.50, e.g. in coins. Why?\n- a list"
    assert sentences_of(text) == ["Dr. J. Smith paid 3.50, e.g. in coins. ", "Why?\n", "- a list"]


@given(st.text("ab .!\n\"'é語。1A", max_size=40))
def test_any_explanation_splits_into_its_sentences_and_is_cut_and_quoted_in_whole_characters(text):
    assert "".join(sentences_of(text)) == text
    edits = edits_of(text, TOKENIZER)
    assert sorted(edits["reordered_"]) == sorted(text)
    cuts = [cut for name, cut in edits.items() if name.startswith("first_")]
    assert cuts[-1] == text
    assert all(map(text.startswith, cuts))
    assert quote_of(TOKENIZER, TEXT, text) == (TEXT[-len(text.encode()) :] if text else "")
    assert all(detail.verdict == "supported" for detail in details_of(text, text))
