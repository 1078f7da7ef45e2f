import pytest
from hypothesis import given
from hypothesis import strategies as st

from nla_megatron.data.documents import Document
from nla_megatron.extraction.picking import Picking
from nla_megatron.prompts.text_tokens import Tokens
from nla_megatron.prompts.tokenizing import load_tokenizer
from tests.tiny import tiny_tokenizer, tiny_tokenizer_with_bos

PLAIN, WITH_BOS = tiny_tokenizer(), tiny_tokenizer_with_bos()
ALPHABET = "abcdefghijklmnopqrstuvwxyz"


def picking(**changes):
    positions = {"positions_per_document": 99, "min_context": 1, "max_context": 99}
    labels = {"whole_words": False, "label_tokens": 3, "nearest_first": False}
    return Picking(**positions | labels | {"held_out": 0.5, "id_column": None, "seed": 0} | changes)


def labels(text, tokenizer=PLAIN, **changes):
    return picking(**changes).pick(tokenizer, Document("id", text))[1]


def test_a_context_counts_its_own_token_and_stays_within_the_bounds():
    assert labels(ALPHABET, min_context=2, max_context=4) == {1: "ab", 2: "abc", 3: "bcd"}


def test_nearest_first_reverses_the_tokens():
    assert labels("abcd", min_context=4, nearest_first=True) == {3: "dcb"}


def test_labels_of_varied_length_take_each_length_and_end_at_their_token():
    found = labels(ALPHABET, min_context=4, shortest_label=2, label_tokens=4)
    assert {len(label) for label in found.values()} == {2, 3, 4}
    assert all(ALPHABET[: position + 1].endswith(label) for position, label in found.items())


def test_white_space_at_a_labels_end_can_be_shown():
    found = labels("a b\nc", min_context=2, show_whitespace=True)
    assert found == {1: "a _", 2: "a b", 3: "b \\n", 4: "b\nc"}


def test_a_continuation_from_the_text_follows_an_arrow_unless_the_text_has_ended():
    more = {"continuation_tokens": 2, "continuation_share": 1.0, "continuation_from": "text"}
    assert labels("abcde", min_context=3, **more) == {2: "abc -> de", 3: "bcd -> e", 4: "cde"}


def test_the_seed_alone_decides_the_positions():
    first, again, other = (labels(ALPHABET, positions_per_document=5, seed=s) for s in (0, 0, 1))
    assert len(first) == len(other) == 5
    assert first == again != other


def test_special_tokens_and_blank_labels_are_never_chosen():
    assert labels("a</s>b  ", WITH_BOS, label_tokens=2) == {1: "a", 3: "b", 4: "b"}


def test_a_whole_word_is_not_part_of_a_word_or_of_a_character():
    found = labels("a cat, I é x_y 7 ω", whole_words=True, label_tokens=1)
    assert list(found.values()) == ["a", "I", "ω"]


@pytest.mark.pretrained
def test_a_whole_word_may_carry_its_leading_space():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    found = labels("The cat antidisestablished, too.", tokenizer, whole_words=True, label_tokens=1)
    assert list(found.values()) == ["The", "cat", "too"]


def test_a_long_labelled_text_keeps_its_bos_and_its_end():
    chooser = picking(positions_per_document=None, max_context=4)
    tokens, found = chooser.pick(WITH_BOS, Document("id", ALPHABET, "letters"))
    assert (tokens.ids, tokens.text, found) == (WITH_BOS.encode("xyz"), "xyz", {3: "letters"})


def test_a_text_that_starts_with_bos_gets_no_second_one():
    assert Tokens.of(WITH_BOS, "<s>a").ids == WITH_BOS.encode("a")


def test_copies_of_a_text_stay_on_one_side_unless_ids_are_given():
    copies = [Document(str(number), "the same text") for number in range(200)]
    assert len(set(map(picking().is_held_out, copies))) == 1
    assert 30 < sum(map(picking(id_column="id", held_out=0.25).is_held_out, copies)) < 70


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_the_pieces_are_the_text_with_one_for_each_of_its_tokens(text):
    tokens = Tokens.of(WITH_BOS, text)
    assert "".join(tokens.pieces().values()) == text
    assert list(tokens.pieces()) == list(range(1, len(tokens.ids)))


def test_a_split_character_goes_to_the_token_that_completes_it():
    assert list(Tokens.of(PLAIN, "aéb").pieces().values()) == ["a", "", "é", "b"]


def chat_labels(tokenizer, chat, **changes):
    document = Document("id", "", chat=[{"role": r, "content": c} for r, c in chat])
    tokens, found = picking(label_tokens=1, **changes).pick(tokenizer, document)
    return tokens.ids, "".join(found.values())


def test_a_chat_gives_the_words_of_its_roles_and_none_of_its_templates(make_tokenizer):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content | trim")
    chat = [("system", "s"), ("user", "user "), ("assistant", "a"), ("user", "\nend")]
    ids, words = chat_labels(tokenizer, chat)
    assert words == "suseraend"
    assert ids.count(tokenizer.bos_token_id) == 1
    assert chat_labels(tokenizer, chat, roles=("user",))[1] == "userend"


def test_a_long_labelled_chat_keeps_its_bos_and_ends_on_its_roles_last_token(tokenizer):
    chat = [("user", ALPHABET * 99), ("assistant", "no")]
    last = {"positions_per_document": None, "max_context": 30}
    ids, word = chat_labels(tokenizer, chat, roles=("user",), **last)
    assert (len(ids), ids[0], word) == (30, tokenizer.bos_token_id, "z")


@pytest.mark.pretrained
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("piece", ["The quick brown fox, 12345. ", " ", "é猫🦉", "=", "a\n\n"])
def test_a_long_text_is_tokenized_only_where_it_is_used_and_to_the_same_ids(piece, last):
    tokenizer, text = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), f"Go {piece * 20_001}"
    whole, tokens = Tokens.of(tokenizer, text), Tokens.at_one_end(tokenizer, text, 50, last=last)
    wanted = slice(-50, None) if last else slice(50)
    assert tokens.ids[wanted] == whole.ids[wanted]
    assert len(tokens.text) < 5000 or piece in " ="
