"""Runs engine_checks.py once for each layout, and reports each of its checks as a test."""

import functools
import json
from importlib.util import find_spec

import pytest
import torch

from tests.launch import python, torchrun
from tests.tiny import FAMILIES


def on(models, *checks):
    return [f"{check}[{model}]" for check in checks for model in models]


MODES = ["llama-replace", "llama-add"]
EQUAL = "greedy_answers_equal_hugging_faces"
CASES = on(
    MODES,
    "prefill_chunked_before_at_and_after_the_marker_changes_nothing",
    "the_prefix_cache_shares_the_text_before_a_vector_and_no_more",
    "a_request_evicted_after_three_tokens_gives_the_same_answer",
)
EVERY_FAMILY = on([f"{family}-{mode}" for family in FAMILIES for mode in ("replace", "add")], EQUAL)
VERBALIZER = on(MODES[:1], "the_verbalizer_explains_arrays_tensors_and_lists")
RULES = on(
    MODES[:1],
    "penalties_count_the_tokens_from_before_an_eviction",
    "the_engine_itself_ends_an_answer_at_a_stop_string",
)
RECURRENT = on(
    ["qwen3_5_text-replace", "qwen3_5_text-add"],
    EQUAL,
    "a_recurrent_state_from_the_prefix_cache_gives_the_answer_of_a_cold_start",
    "an_evicted_request_computes_its_recurrent_state_again",
)
BF16 = ["llama-replace", "gemma3_text-replace"]  # the second has a sliding window
OURS_IN_BF16 = on(BF16, "our_kernel_serves_bf16_in_blocks_too_small_for_flash_attn_2")
LOCAL, TP2 = ["--transformer-impl=local"], ["--tensor-model-parallel-size=2", "--sequence-parallel"]

LAUNCHES = {
    "alone": (
        1,
        LOCAL,
        [
            *on(MODES[:1], "a_dropped_verbalizer_frees_its_model_and_cache"),
            *EVERY_FAMILY,
            *CASES,
            *RULES,
            *OURS_IN_BF16,
            *RECURRENT,
            *on(
                ["small gemma4-replace"],
                EQUAL,
                "prefill_chunked_before_at_and_after_the_marker_changes_nothing",
                "the_prefix_cache_shares_the_text_before_a_vector_and_no_more",
                "a_request_evicted_after_three_tokens_gives_the_same_answer",
            ),
            *on(
                ["qwen3_5_text-replace"],
                "our_kernel_serves_bf16_in_blocks_too_small_for_flash_attn_2",
                "more_prompts_than_a_step_keeps_states_for_are_answered_the_same",
                "suspending_and_resuming_changes_nothing",
                "a_seeded_answer_does_not_depend_on_its_batch",
            ),
            *on(MODES, "suspending_and_resuming_changes_nothing"),
            *on(
                MODES[:1],
                "a_burst_too_large_for_any_graph_is_exact",
                "a_full_batch_takes_waiting_requests_in_groups_and_answers_the_same",
                "a_later_vector_does_not_spoil_the_blocks_of_an_earlier_one",
                "a_request_whose_vectors_do_not_match_fails_alone",
                "a_seeded_answer_does_not_depend_on_its_batch",
                "draws_follow_the_processed_log_probs",
                "the_sampler_serves_several_rows_of_one_request",
                "the_static_engine_takes_the_sampler",
            ),
            *VERBALIZER,
            "the_verbalizer_takes_an_encoder_decoder[t5]",
        ],
    ),
    "four_ranks": (
        4,
        [*LOCAL, *TP2, "--pipeline-model-parallel-size=2"],
        [
            *on(["llama-replace", "gemma3_text-add", "gpt2-replace"], EQUAL),
            *CASES[1::2],
            *RECURRENT[1::2],
            *RULES,
            # These two run as two replicas of TP2.
            *on(MODES[:1], "sharded_logits_give_the_same_answers"),
            *VERBALIZER,
        ],
    ),
}
if torch.cuda.is_available() and find_spec("transformer_engine"):
    LAUNCHES["te"] = (1, ["--transformer-impl=transformer_engine"], EVERY_FAMILY[1::3] + CASES[::2])
if torch.cuda.is_available() and find_spec("flash_attn_2_cuda"):
    LAUNCHES["flash_attn_2"] = (1, LOCAL, on(BF16, "flash_attn_2_serves_blocks_of_256"))
if torch.cuda.is_available() and find_spec("flash_attn_3"):
    LAUNCHES["flash_attn_3"] = (1, LOCAL, on(BF16, "flash_attn_3_serves_small_blocks"))


@pytest.fixture(scope="module")
def launch(verbalizers, tmp_path_factory):
    @functools.cache
    def reports_of(layout):
        ranks, flags, names = LAUNCHES[layout]
        reports = tmp_path_factory.mktemp(layout)
        start = python if ranks == 1 else functools.partial(torchrun, ranks)
        command = [
            "-m",
            "tests.generation.engine_checks",
            verbalizers,
            *names,
            "--nla-fp32",
            *flags,
        ]
        ended = start(*command, env={"REPORTS": str(reports)}, check=False)
        if ended.returncode:
            return [dict.fromkeys(names, ended.stderr[-6000:])]
        return [json.loads((reports / str(rank)).read_text()) for rank in range(ranks)]

    return reports_of


@pytest.mark.parametrize(
    ("layout", "check"), [(layout, name) for layout in LAUNCHES for name in LAUNCHES[layout][2]]
)
def test_engine(launch, layout, check):
    for report in launch(layout):
        if report[check]:
            pytest.fail(report[check], pytrace=False)
