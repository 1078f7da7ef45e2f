from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.prompts.markers import (
    check_tokenizer,
    choose_marker,
    complete_sidecar,
    encode_ar_prompt,
    encode_prompt,
)
from nla_megatron.prompts.templates import (
    DEFAULT_AV_TEMPLATE,
    av_prompt,
    fill,
    unwrap_explanation,
    wrap_explanation,
)
from nla_megatron.prompts.tokenizing import end_of_turn_id, load_tokenizer

PROMPT = "Explain <concept><INJECT></concept>"


def test_a_template_is_filled_once_and_never_evaluated():
    template = '{{"a": {x}}} {x.__class__} {0} { {y}'
    assert fill(template, x="{y}\\1", y="Y") == '{"a": {y}\\1} {x.__class__} {0} { Y'


@given(st.lists(st.sampled_from(["{{", "}}", "{x}", "x", " "])).map("".join), st.text("{x}\\1"))
def test_a_template_that_format_takes_is_filled_as_format_would(template, value):
    assert fill(template, x=value) == template.format(x=value)


@pytest.mark.parametrize(
    "response",
    [
        wrap_explanation("A b"),
        "So: <explanation>A b</explanation>.",
        "<explanation>\nA b",
        "A b",
    ],
)
def test_an_explanation_is_found_with_or_without_its_tags(response):
    assert unwrap_explanation(response) == "A b"


def test_a_prompt_is_what_the_chat_template_gives_and_has_one_site(tokenizer, sidecar):
    expected = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Explain <concept>ω</concept>"}], add_generation_prompt=True
    )["input_ids"]
    assert av_prompt(sidecar) == PROMPT
    for prompt in (PROMPT, [{"content": PROMPT, "role": " User"}], PROMPT.replace("<INJECT>", "ω")):
        assert encode_prompt(tokenizer, prompt, sidecar) == expected
    assert encode_prompt(tokenizer, PROMPT, replace(sidecar, injection_char=None)) == expected
    assert len(prompt_sites(expected, sidecar.marker)) == 1


def test_a_tokenizer_that_adds_bos_gives_exactly_one(make_tokenizer, chat_without_bos, sidecar):
    with_bos = replace(sidecar, ar_template="<bos>{explanation}")
    for tokenizer in (
        make_tokenizer(),
        make_tokenizer(chat=chat_without_bos),
        make_tokenizer(chat=None),
    ):
        for ids in (
            encode_prompt(tokenizer, PROMPT, sidecar),
            encode_ar_prompt(tokenizer, "Text", sidecar),
            encode_ar_prompt(tokenizer, "Text", with_bos),
        ):
            assert (ids[0], ids.count(0)) == (0, 1)


def test_a_plain_tokenizer_gets_the_bare_text(make_tokenizer, sidecar):
    tokenizer = make_tokenizer(adds_bos=False, chat=None)
    ids = encode_prompt(tokenizer, [{"role": "user", "content": PROMPT}], sidecar)
    assert tokenizer.decode(ids) == "Explain <concept>ω</concept>"
    assert end_of_turn_id(tokenizer) == tokenizer.eos_token_id


def test_a_merged_neighbour_is_refused_with_the_tokens_shown(tokenizer, sidecar):
    with pytest.raises(InputError, match=r"""prompt has .*'>"'\(\d+\) 'ω'\(\d+\) '</'"""):
        encode_prompt(tokenizer, f'{PROMPT} <concept>"<INJECT></concept>', sidecar)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "missing"),
        (7, "must be text"),
        ([{"who": "human", "said": "Hi"}], "`content`"),
        ([{"role": "usr", "content": "Hi"}], "'usr' is not one of"),
        ("\ud83d", "not valid Unicode"),
    ],
    ids=ascii,
)
def test_a_malformed_prompt_is_refused(tokenizer, sidecar, prompt, cause):
    with pytest.raises(InputError, match=cause):
        encode_prompt(tokenizer, prompt, sidecar)


def test_a_placeholder_is_never_tokenized_as_text(tokenizer):
    with pytest.raises(InputError, match="no marker is recorded"):
        encode_prompt(tokenizer, PROMPT, Sidecar())


def test_a_marker_is_chosen_in_its_prompt(make_tokenizer):
    tokenizer = make_tokenizer(merges=[("Ġ", "Ïī"), ("×", "©")])  # " ω" and "ש" are tokens
    assert choose_marker(tokenizer, "a:{injection_char}.")[0] == "ω"
    assert choose_marker(tokenizer, "a {injection_char}.")[0] == "ש"
    with pytest.raises(InputError, match="no character stays one token"):
        choose_marker(make_tokenizer(chat=None), "At the end:{injection_char}")


def test_either_half_of_a_marker_gives_the_other(tokenizer, sidecar):
    for half in (replace(sidecar, marker=None), replace(sidecar, injection_char=None)):
        assert complete_sidecar(tokenizer, half) == sidecar


def test_a_tokenizer_that_disagrees_with_the_sidecar_is_refused(tokenizer, sidecar):
    check_tokenizer(tokenizer, sidecar)
    for changes, cause in [
        ({"marker": replace(sidecar.marker, token_id=50)}, "should be token 50"),
        ({"marker": replace(sidecar.marker, token_id=9999)}, "needs token 9999"),
        ({"marker": replace(sidecar.marker, left_id=50)}, "0 became sites"),
        ({"critic_suffix_ids": (5, 6)}, r"critic_suffix_ids is \[5, 6\]"),
    ]:
        with pytest.raises(InputError, match=f"disagrees with the sidecar.*{cause}"):
            check_tokenizer(tokenizer, replace(sidecar, **changes))


@pytest.mark.parametrize("config", ["", '{"model_type": "gpt2"}', '{"model_type": "t5"}'])
def test_a_folder_with_no_tokenizer_is_refused(tmp_path, config):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match=r"folder that holds tokenizer\.json"):
        load_tokenizer(tmp_path)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("openai-community/gpt2", "<|endoftext|>"),
        ("google/flan-t5-small", "</s>"),
    ],
)
def test_real_tokenizers_get_a_marker_that_also_holds_in_a_run(name, end):
    tokenizer = load_tokenizer(name)
    char, marker = choose_marker(tokenizer, DEFAULT_AV_TEMPLATE)
    sidecar = Sidecar(marker=marker, injection_char=char, av_template=DEFAULT_AV_TEMPLATE)
    check_tokenizer(tokenizer, sidecar)
    ids = encode_prompt(tokenizer, PROMPT.replace("<INJECT>", "<INJECT>" * 3), sidecar)
    assert len(prompt_sites(ids, marker)) == 3
    assert tokenizer.decode([end_of_turn_id(tokenizer)]) == end
