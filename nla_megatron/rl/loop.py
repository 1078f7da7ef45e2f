"""GRPO on the verbalizer, with the reconstructor learning alongside."""

import math
import statistics

from nla_megatron.compat.schedule import end_schedule_at
from nla_megatron.console import say, without_progress
from nla_megatron.errors import CheckFailed
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.rl.checkpoints import HALVES, Checkpoints, Position
from nla_megatron.rl.grpo import advantages
from nla_megatron.rl.held_out import evaluate
from nla_megatron.rl.job import RlJob
from nla_megatron.rl.policy import Policy
from nla_megatron.rl.progress import Progress, Stopwatch
from nla_megatron.rl.reward_model import RewardModel
from nla_megatron.rl.rewards import Rewards
from nla_megatron.rl.step_checks import StepRefused, why_nothing_was_learnt
from nla_megatron.runtime.alarm import Alarm
from nla_megatron.training.run_folder import RunFolder


def take_step(
    job: RlJob, policy: Policy, scorer: RewardModel, reward: Rewards, at: Position, timed: Stopwatch
) -> dict[str, float]:
    settings = job.settings
    with timed("rollouts"):
        rows, seed = job.batch(at.vectors), (settings.seed + 1 << 32) + at.rollouts
        rollouts = policy.roll_out(
            job.train.samples, rows, settings.group_size, seed, cuts=job.cuts(seed)
        )
    with timed("reconstructor"):
        cosines = scorer.study(scorer.read_well_formed(rollouts))
    with timed("rewards"):
        rewards = reward(rollouts, cosines)
    with timed("reference"):
        reference = policy.reference_log_probs(rollouts)
    with timed("verbalizer"):
        gains = advantages(rewards, settings.group_size)
        figures = policy.learn(rollouts, gains, reference, is_first_step=at.step == 0)
    with timed("reconstructor"):  # last, so that a refused step changes neither half
        figures |= scorer.learn()
    groups = rewards.view(-1, settings.group_size)
    return figures | {
        "reward": rewards.mean().item(),
        "tied": (groups == groups[:, :1]).all(1).double().mean().item(),
        "malformed": 1 - len(cosines) / len(rollouts),
        "length": statistics.fmean(rollout.length for rollout in rollouts),
    }


def reinforce(job: RlJob) -> None:
    with RunFolder(job.settings.save, HALVES).held() as folder:
        checkpoints, reward = Checkpoints(job, folder), Rewards(job.settings)
        progress = Progress(job, folder)
        if (step := checkpoints.saved.step) >= job.steps:
            say(f"no step is left: {folder.root} has taken {step:,}. Raise --train-iters.")
            if not progress.owes_evaluation(step):
                return
        for start in (job.verbalizer, job.reconstructor):  # refuses a layout that either can't take
            megatron_args(start.source.architecture, job.settings.layout)
        with progress.reporting(), without_progress():
            _loop(job, reward, checkpoints, progress)
        if best := checkpoints.best:
            say(
                f"the best held-out frozen_fve, {best['frozen_fve']:.3f}, is that of step "
                f"{best['step']:,}: {checkpoints.where(best['step'])}"
            )


def _loop(job: RlJob, reward: Rewards, checkpoints: Checkpoints, progress: Progress) -> None:
    settings, at = job.settings, checkpoints.saved
    halves = policy, scorer = Policy(job), RewardModel(job)
    checkpoints.load(halves)
    policy.start_engine()

    def evaluate_if_due() -> None:
        if progress.owes_evaluation(at.step):
            evaluation = evaluate(job, policy, scorer)
            checkpoints.note_score(at.step, evaluation.figures["frozen_fve"])
            progress.held_out(at.step, evaluation)

    alarm, stalled = Alarm(math.inf if settings.save_interval else settings.save_minutes), 0
    evaluate_if_due()
    with alarm.restoring_handlers():
        alarm.set()
        while at.step < job.steps:
            try:
                figures = take_step(job, policy, scorer, reward, at, seconds := Stopwatch())
            except StepRefused:
                checkpoints.save(halves, at, stalled=stalled > 0)
                raise
            at = at.after(settings.global_batch_size, settings.rollouts)
            for half in halves if job.pace.refit(at.step) else ():
                end_schedule_at(half.learner.schedule, job.steps)
            progress.step(at.step, figures, seconds)

            cause = why_nothing_was_learnt(figures, settings)
            if (stalled := stalled + 1 if cause else 0) >= settings.patience:
                raise CheckFailed(
                    f"the run cannot learn: for {stalled} steps, {cause} The last good models are "
                    f"{checkpoints.where(checkpoints.last_good)}. --nla-patience sets how long to "
                    "wait."
                )
            keep = at.step == job.steps or at.step % (settings.save_interval or math.inf) == 0
            # An evaluation may fail, or find this step the best, so a save comes before it.
            if alarm.rings(at.step) or keep or progress.owes_evaluation(at.step):
                checkpoints.save(halves, at, keep=keep, stalled=stalled > 0)
                alarm.restart_clock()
            if alarm.stopped_by:
                raise alarm.stop()
            evaluate_if_due()
