"""Run by test_rl.py: one RL step beside a plain GRPO in Hugging Face, and the failures it stops."""

import contextlib
import math
import shutil
from dataclasses import replace
from itertools import batched

import peft
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.rl.settings import RlSettings
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.weight_map import WeightMap
from tests.adapters import load_adapter, with_adapter
from tests.gradients import their_tensors
from tests.on_ranks import RANKS, one_rank_only, shared_folder
from tests.reference import blocks_of, injected, load_reference
from tests.rl.toy_pair import PROMPTS, prompt_ids
from tests.tiny import AR_TEMPLATE, WIDTH, tiny_sidecar
from tests.verbalizers import engine_config, save_verbalizer

prepare_machine()

from nla_megatron.rl.checkpoints import Position  # noqa: E402
from nla_megatron.rl.held_out import evaluate  # noqa: E402
from nla_megatron.rl.job import open_rl_job  # noqa: E402
from nla_megatron.rl.loop import take_step  # noqa: E402
from nla_megatron.rl.policy import Policy  # noqa: E402
from nla_megatron.rl.progress import Stopwatch  # noqa: E402
from nla_megatron.rl.reward_model import RewardModel  # noqa: E402
from nla_megatron.rl.rewards import Rewards  # noqa: E402
from nla_megatron.rl.step_checks import StepRefused  # noqa: E402
from nla_megatron.weights.pieces import pieces  # noqa: E402

FOLDER, GROUP, KL_COEF = shared_folder(), 6, 0.5
MICRO_BATCH = 13 if torch.cuda.is_available() and RANKS > 1 else 5
"""Ranks that share a GPU wait milliseconds for each exchange, so there they make fewer."""
ALONE = Layout(dtype=torch.float32)
TP = replace(ALONE, tensor_model_parallel_size=2)
SP = replace(TP, sequence_parallel=True)
LAYOUTS = {
    "alone": ALONE,
    "bf16": Layout(dtype=torch.bfloat16),
    "DP2": ALONE,
    "TP2": TP,
    "TP2+SP": SP,
    "PP2": replace(ALONE, pipeline_model_parallel_size=2),
    "TP2+SP x PP2": replace(SP, pipeline_model_parallel_size=2),
    "TP2+SP x DP2": SP,
}
FULL, LORA = {}, {"lora_rank": 4, "lora_alpha": 6}
CONTINUED = {"continue_adapters": True}
BOTH = [("replace", FULL), ("add", LORA)]
OTHER = [("add", FULL), ("replace", LORA)]
CASES = {
    1: {"alone": BOTH + OTHER},
    2: {"DP2": BOTH, "TP2": OTHER, "TP2+SP": BOTH, "PP2": OTHER},
    4: {"TP2+SP x PP2": BOTH[1:], "TP2+SP x DP2": OTHER[:1]},
}[RANKS]
each_case = pytest.mark.parametrize(
    ("layout", "mode", "lora"),
    [(layout, *case) for layout in CASES for case in [*CASES[layout], ("add", CONTINUED)]],
)


class Rig:
    def __init__(self, layout="alone", mode="replace", lora=FULL, **settings):
        self.mode, self.at = mode, Position()
        is_split = LAYOUTS[layout] not in (ALONE, LAYOUTS["bf16"])
        kind = " adapter" * (lora is CONTINUED)
        known = RlSettings(
            verbalizer=str(FOLDER / f"{mode}{kind}"),
            reconstructor=str(FOLDER / f"ar{kind}"),
            data=str(FOLDER / "rl.parquet"),
            save=FOLDER / "unused",
            global_batch_size=4,
            group_size=GROUP,
            max_new_tokens=5,
            kl_coef=KL_COEF,
            lr=3e-3,
            layout=LAYOUTS[layout],
            **lora,
            engine=EngineOptions(max_tokens=256, config=engine_config() if is_split else {}),
            optimization={"micro_batch_size": MICRO_BATCH, "clip_grad": 0.0},
        )
        self.job = job = open_rl_job(replace(known, **settings))
        self.policy, self.critic = Policy(job), RewardModel(job)
        self.policy.start_engine()

    def step(self, edit=lambda rollout: rollout):
        """`edit` comes between the sampler and the trainer."""

        def roll_out(*arguments, **options):
            self.rollouts = Policy.roll_out(self.policy, *arguments, **options)
            return list(map(edit, self.rollouts))

        self.policy.roll_out, pay = roll_out, Rewards(self.job.settings)
        figures = take_step(self.job, self.policy, self.critic, pay, self.at, Stopwatch())
        self.at = self.at.after(4, 4 * GROUP)
        return figures

    def parameters(self):
        return [*self.policy.model.parameters(), *self.critic.model.parameters()]

    def weights(self):
        return [parameter.clone() for parameter in self.parameters()]


class Twin:
    """One half in Hugging Face, a little way into training, and ours made the same."""

    def __init__(self, trainee, head=None):
        self.trainee, self.source = trainee, trainee.start.source
        self.lora = trainee.start.adapters and trainee.start.adapters.lora
        self.model, self.head = load_reference(self.source.root.name), head
        self.supervised = load_reference(self.source.root.name)
        torch.manual_seed(0)
        if trainee.start.continues:
            self.supervised = load_adapter(self.source.name, self.source.root.name).get_base_model()
            self.adapted = peft.PeftModel.from_pretrained(
                self.model, self.source.name, is_trainable=True
            )
            for piece in self._trained(torch.detach):
                wanted = self._theirs(piece.name, torch.detach)[piece.where]
                assert torch.equal(piece.data.cpu(), wanted)
        elif self.lora:
            self.adapted = with_adapter(self.model)
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if "lora_B" in name:
                    parameter *= 0.1
                elif not self.lora and head is None:
                    parameter += 0.004 * torch.randn_like(parameter)
        for piece in self._trained(torch.detach):
            whole = self._theirs(piece.name, torch.detach)[piece.where]
            piece.data[: len(whole)] = whole

    def error(self):
        """Return the worst relative error of a gradient, on any rank."""
        ours = self._trained(lambda p: getattr(p, "main_grad", p))
        theirs = [self._theirs(piece.name, lambda p: p.grad) for piece in ours]
        floor, errors = 1e-3 * max(whole.norm() for whole in theirs), []
        for piece, whole in zip(ours, theirs, strict=True):
            part = whole[piece.where]
            errors.append((piece.data[: len(part)].cpu() - part).norm() / (whole.norm() + floor))
        dist.all_reduce(worst := max(errors).to(device()), dist.ReduceOp.MAX)
        return worst.item()

    def grad_norm(self):
        tensors = [*self.model.parameters(), *[self.head] * (self.head is not None)]
        return torch.stack([p.grad.norm() for p in tensors if p.grad is not None]).norm().item()

    def _trained(self, of):
        return [p for p in pieces([self.trainee.model], of) if self.trainee._changes(p.name)]

    def _theirs(self, name, of):
        if name == "output_layer.weight" and self.head is not None:
            return of(self.head)
        if self.lora:
            return their_tensors(name, self.lora, self.adapted, self.source, of)
        weights = WeightMap(self.source.architecture)
        named = {n.removeprefix("model."): p for n, p in self.model.named_parameters()}
        return weights.to_megatron(name, [of(named[n]) for n in weights.names[name]])


def plain_grpo(rollouts, mode, policy, critic, cuts=False):
    """Return the step's figures, and leave its gradients on the twins."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / mode)
    reader = transformers.AutoTokenizer.from_pretrained(FOLDER / "ar")
    errors, rewards, losses, kls = [], [], [], []
    answers = [rollout.sample.tokens[rollout.sample.prompt_length :] for rollout in rollouts]

    for rollout, answer in zip(rollouts, answers, strict=True):
        text = tokenizer.decode(answer, skip_special_tokens=True)
        said, closed, _ = text.split("<explanation>", 1)[-1].partition("</explanation>")
        ended = answer[-1] == tokenizer.eos_token_id
        if not (closed if ended else cuts and "<explanation>" in text) or not said.strip():
            rewards.append(-2.0)
            continue
        tag = "" if rollout.layer is None else f"{rollout.layer}: "
        states, ids = [], reader.encode(tag + AR_TEMPLATE.format(explanation=said.strip()))
        with blocks_of(critic.model)[2].register_forward_hook(
            lambda *call, seen=states: seen.append(call[2])
        ):
            critic.model(torch.tensor([ids]))
        pair = torch.stack([critic.head @ states[0][0, -1], torch.tensor(rollout.vector)])
        errors.append(F.mse_loss(*F.normalize(pair) * WIDTH**0.5))
        rewards.append(-errors[-1].item())
    (mse := torch.stack(errors).mean()).backward()

    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, GROUP)
    advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)
    for rollout, answer, advantage in zip(rollouts, answers, advantages.flatten(), strict=True):
        row = int(rollout.row["detokenized_text_truncated"].split()[1])
        ids, site = prompt_ids(tokenizer, PROMPTS[row % 2])
        tokens, vector = (
            torch.tensor([ids + answer]),
            5 * F.normalize(torch.tensor(rollout.vector)[None]),
        )
        both = []
        for model in (policy.model, policy.supervised):
            with injected(model, tokens, [(0, site)], vector, mode) as embeddings:
                logits = model(inputs_embeds=embeddings).logits[0, len(ids) - 1 : -1]
            both.append(-F.cross_entropy(logits, torch.tensor(answer), reduction="none"))
        kls.append(kl := ((both[0] - both[1].detach()).square() / 2).mean())
        losses.append(-advantage.item() * both[0].mean() + KL_COEF * kl)
    (loss := torch.stack(losses).mean()).backward()
    return {
        "loss": loss.item(),
        "kl": torch.stack(kls).mean().item(),
        "reward": groups.mean().item(),
        "mse": mse.item(),
        "tied": (groups.std(1) < 1e-7).double().mean().item(),
        "malformed": 1 - len(errors) / len(rollouts),
        "grad_norm": policy.grad_norm(),
        "reconstructor_grad_norm": critic.grad_norm(),
    }


def with_moved_sites(rollout):
    sites = [site + 1 for site in rollout.sample.sites]
    return replace(rollout, sample=replace(rollout.sample, sites=sites))


@each_case
def test_a_steps_figures_and_gradients_are_a_plain_grpos_and_a_moved_sites_are_not(
    layout, mode, lora
):
    rig = Rig(layout, mode, lora, lr=0.0, max_logprob_gap=100.0, recompute=layout == "PP2")
    head = load_file(FOLDER / "ar" / "value_head.safetensors")["weight"].requires_grad_()
    policy, critic = Twin(rig.policy), Twin(rig.critic, head)
    rig.at = start = Position(step=1)
    figures = rig.step()
    wanted = plain_grpo(rig.rollouts, mode, policy, critic)

    errors = policy.error(), critic.error()
    print(layout, mode, lora, errors, figures)
    assert {name: figures[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    assert wanted["kl"] > 1e-5 and 0 < wanted["malformed"] < 1
    assert max(errors) < 1e-4
    rig.at = start
    rig.step(with_moved_sites)
    assert policy.error() > 1e-2


@pytest.mark.parametrize("layout", list(CASES)[:1])
def test_a_step_with_random_cuts_is_a_plain_grpo_on_the_cut_answers(layout):
    rig = Rig(layout, "add", LORA, lr=0.0, max_logprob_gap=100.0, shortest_cut=2)
    head = load_file(FOLDER / "ar" / "value_head.safetensors")["weight"].requires_grad_()
    policy, critic = Twin(rig.policy), Twin(rig.critic, head)
    rig.at = Position(step=1)
    figures = rig.step()
    wanted = plain_grpo(rig.rollouts, "add", policy, critic, cuts=True)
    assert {name: figures[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    assert max(policy.error(), critic.error()) < 1e-4

    cuts = rig.job.cuts(rig.job.settings.seed + 1 << 32)
    assert 2 in cuts and max(cuts) > 2
    for cut, group in zip(cuts, batched(rig.rollouts, GROUP), strict=True):
        assert all(r.length == cut or (r.length < cut and r.sample.tokens[-1] == 1) for r in group)
    assert any(r.is_well_formed and r.length == 2 for r in rig.rollouts)


@one_rank_only
def test_a_step_over_several_layers_is_a_plain_grpo_that_names_each_rows_own(tmp_path):
    several = {"extract_layer": None, "layers": (1, 2), "ar_template": "{layer}: " + AR_TEMPLATE}
    for name in ("add", "ar"):
        copy = shutil.copytree(FOLDER / name, tmp_path / name)
        save_sidecar(replace(load_sidecar(copy), **several), copy)
    columns = pq.read_table(FOLDER / "rl.parquet").to_pydict()
    columns["activation_layer"] = [1 + row // 2 % 2 for row in range(96)]
    write_activations(data := tmp_path / "rl.parquet", [columns], tiny_sidecar(**several))
    files = {"verbalizer": tmp_path / "add", "reconstructor": tmp_path / "ar", "data": data}
    paths = {name: str(path) for name, path in files.items()}
    rig = Rig("alone", "add", LORA, lr=0.0, max_logprob_gap=100.0, **paths)
    head = load_file(FOLDER / "ar" / "value_head.safetensors")["weight"].requires_grad_()
    policy, critic = Twin(rig.policy), Twin(rig.critic, head)
    rig.at = Position(step=1)
    figures = rig.step()
    wanted = plain_grpo(rig.rollouts, "add", policy, critic)
    assert {rollout.layer for rollout in rig.rollouts} == {1, 2}
    assert {name: figures[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    assert max(policy.error(), critic.error()) < 1e-4


@one_rank_only
def test_each_detail_that_the_text_lacks_costs_the_penalty():
    def claiming(rollout):
        row = rollout.row | {"detokenized_text_truncated": "Ada Lovelace wrote it in 1843."}
        return replace(rollout, row=row, explanation='by Lovelace or Babbage, in 1843, "on looms"')

    plain, figures = (Rig(unsupported_penalty=x).step(claiming) for x in (0, 0.25))
    assert figures["reward"] == pytest.approx(plain["reward"] - 2 * 0.25)


@pytest.mark.parametrize("lora", [LORA, CONTINUED])
@pytest.mark.parametrize("layout", CASES)
def test_halves_on_one_base_get_the_gradients_of_halves_with_a_base_each(layout, lora, monkeypatch):
    halves = {"verbalizer": str(FOLDER / "add adapter"), "reconstructor": str(FOLDER / "ar on add")}
    options = {"lora": lora, "max_logprob_gap": 100.0, "recompute": layout == "PP2", **halves}
    shared = Rig(layout, "add", **options)
    monkeypatch.setattr("nla_megatron.rl.job.share_bases", lambda *sources: sources)
    apart = Rig(layout, "add", **options)

    def error(half):
        models = (getattr(rig, half).model for rig in (shared, apart))
        ours, theirs = (
            torch.cat([p.main_grad.flatten() for p in model.parameters() if p.requires_grad])
            for model in models
        )
        dist.all_reduce(worst := (ours - theirs).norm() / theirs.norm(), dist.ReduceOp.MAX)
        return worst.item()

    def frozen(rig, half):
        return {p.data_ptr() for p in getattr(rig, half).model.parameters() if not p.requires_grad}

    assert frozen(shared, "critic") <= frozen(shared, "policy")
    assert frozen(apart, "critic").isdisjoint(frozen(apart, "policy"))
    figures = shared.step()
    assert figures == pytest.approx(apart.step(), rel=1e-4, abs=1e-5)
    print(layout, lora, errors := [error("policy"), error("critic")])
    assert figures["kl"] == 0 and max(errors) < 1e-5
    shared.step(with_moved_sites)
    apart.step()
    assert error("policy") > 1e-2


@one_rank_only
def test_the_frozen_reconstructor_of_a_lora_run_is_never_loaded_again(monkeypatch):
    rig = Rig(lora=CONTINUED, eval_rows=16)
    before = evaluate(rig.job, rig.policy, rig.critic)
    monkeypatch.setattr("nla_megatron.weights.loading.load_weights", None)
    rig.critic.study(
        rig.critic.read_well_formed(rig.policy.roll_out(rig.job.train.samples, [0, 1], 4, 0))
    )
    rig.critic.learn()
    after = evaluate(rig.job, rig.policy, rig.critic)
    assert before.figures["fve"] == pytest.approx(before.figures["frozen_fve"], abs=1e-5)
    assert after.figures["frozen_fve"] == before.figures["frozen_fve"]
    assert abs(after.figures["fve"] - before.figures["fve"]) > 1e-3


@pytest.mark.parametrize(
    ("layout", "mode", "lora"),
    [
        (layout, *CASES[layout][index // 2 % len(CASES[layout])])
        for index, layout in enumerate(CASES)
    ]
    + [("alone", "add", LORA)] * (RANKS == 1),
)
def test_the_kl_starts_at_0_and_the_sampler_follows_each_update(layout, mode, lora):
    sharded = {"use_distributed_optimizer": "DP2" in layout}
    rig = Rig(layout, mode, lora, optimization=sharded)
    steps = [rig.step() for _ in range(3)]
    print(layout, mode, lora, [(step["kl"], step["logprob_gap"]) for step in steps])
    assert steps[0]["kl"] < 1e-9 < 1e-6 < steps[2]["kl"]  # so stale weights would be 1e-3 off
    assert max(step["logprob_gap"] for step in steps) < 1e-4


@one_rank_only
@pytest.mark.parametrize(
    "family", ["gemma2", "gemma3_text", "gpt2", "qwen3_moe", "qwen3_5_text", "small gemma4"]
)
def test_the_sampler_and_the_trainer_agree_in_other_families(family, tmp_path):
    verbalizer = str(save_verbalizer(tmp_path, family))
    rig = Rig(verbalizer=verbalizer, lora=LORA, reward="tests.rl.own_rewards:by_place")
    first, second = rig.step(), rig.step()
    assert first["kl"] == 0 < second["kl"]
    assert max(first["logprob_gap"], second["logprob_gap"]) < 1e-3


def refusal(rig, *edit):
    before = rig.weights()
    with pytest.raises(StepRefused) as caught:
        rig.step(*edit)
    assert all(map(torch.equal, before, rig.weights()))
    return str(caught.value)


@pytest.mark.parametrize("layout", list(CASES)[-1:])
def test_a_lost_injection_stops_the_step_with_its_cause(layout, monkeypatch):
    from nla_megatron.injection.plan import Plan

    @contextlib.contextmanager
    def blind(owner, name):
        """`owner.name` runs with an injector that writes nothing."""
        original = getattr(owner, name)

        def call(*arguments, **options):
            with monkeypatch.context() as patch:
                patch.setattr(Plan, "apply", lambda plan, hidden, mode: hidden)
                return original(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, call)
            yield

    rig = Rig(layout, engine=EngineOptions(cuda_graphs=False))
    with blind(Policy, "roll_out"):
        assert "the sampler lost the injection" in refusal(rig)
    with blind(Policy, "reference_log_probs"):
        assert "the reference did not get the vectors" in refusal(rig)
    step = rig.policy.learner.step
    with monkeypatch.context() as patch:
        lost = lambda samples, *rest: step([replace(s, sites=[]) for s in samples], *rest)  # noqa: E731
        patch.setattr(rig.policy.learner, "step", lost)
        assert "the trainer lost" in refusal(rig)
    assert "old weights" in refusal(
        rig, lambda r: replace(r, log_probs=[x - 1 for x in r.log_probs])
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("not_finite", "is nan for the answer"),
        ("too_few", "returned 1 numbers"),
        ("fails", "KeyError"),
    ],
)
@pytest.mark.parametrize("layout", list(CASES)[:1] * (RANKS < 4))
def test_a_users_reward_that_is_wrong_never_reaches_the_weights(function, cause, layout):
    assert cause in refusal(Rig(layout, reward=f"tests.rl.own_rewards:{function}"))


@one_rank_only
def test_a_users_reward_and_the_length_penalty_add_to_the_reconstructors():
    plain = Rig().step()
    figures = Rig(reward="tests.rl.own_rewards:by_length", length_penalty=0.25).step()
    assert figures["reward"] == pytest.approx(plain["reward"] + (1 - 0.25) * plain["length"])


@one_rank_only
def test_a_gradient_that_is_not_finite_leaves_the_verbalizer_as_it_was():
    rig = Rig(kl_coef=math.inf)
    before = [parameter.clone() for parameter in rig.policy.model.parameters()]
    assert not math.isfinite(rig.step()["grad_norm"])
    assert all(map(torch.equal, before, rig.policy.model.parameters()))


@one_rank_only
def test_answers_that_are_all_cut_off_get_minus_2_and_teach_the_reconstructor_nothing(tmp_path):
    rig = Rig(max_new_tokens=2)
    before = [parameter.clone() for parameter in rig.critic.model.parameters()]
    figures = rig.step()
    assert (figures["reward"], figures["malformed"]) == (-2, 1)
    assert all(map(torch.equal, before, rig.critic.model.parameters()))
    rig.critic.save(tmp_path, 1)  # with an optimizer that has never stepped
    (fresh := Rig()).critic.load(tmp_path)
    assert fresh.step() == Rig().step()


@one_rank_only
@pytest.mark.parametrize("lora", [FULL, LORA, CONTINUED])
def test_in_bf16_a_loaded_checkpoint_takes_the_same_next_steps(lora, tmp_path):
    rig, fresh = (Rig("bf16", lora=lora, lr=1e-4) for _ in range(2))
    rig.step()
    for name in ("policy", "critic"):
        (tmp_path / name).mkdir()
        getattr(rig, name).save(tmp_path / name, 1)
        getattr(fresh, name).load(tmp_path / name)
    fresh.at = rig.at
    assert [fresh.step() for _ in range(2)] == [rig.step() for _ in range(2)]
