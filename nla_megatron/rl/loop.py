"""GRPO on the verbalizer, with the reconstructor learning alongside."""

import math
import statistics

from nla_megatron.console import say, without_progress
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.rl.critic import Critic
from nla_megatron.rl.grpo import advantages
from nla_megatron.rl.held_out import evaluate
from nla_megatron.rl.logbook import Logbook, Stopwatch
from nla_megatron.rl.policy import Policy
from nla_megatron.rl.rewards import Rewards
from nla_megatron.rl.rl_job import RlJob
from nla_megatron.rl.run_folder import Position, RunFolder
from nla_megatron.rl.watch import StepRefused
from nla_megatron.runtime.alarm import Alarm


def take_step(
    job: RlJob, policy: Policy, critic: Critic, pay: Rewards, at: Position, timed: Stopwatch
) -> dict[str, float]:
    settings = job.settings
    with timed("rollouts"):
        rows, seed = job.batch(at.vectors), (settings.seed + 1 << 32) + at.rollouts
        rollouts = policy.roll_out(job.train.samples, rows, settings.group_size, seed)
    with timed("rewards"):  # by the reconstructor as it was before this step
        readings = critic.read_well_formed(rollouts)
        rewards = pay(rollouts, critic.cosines(readings))
    with timed("reference"):
        reference = policy.reference_log_probs(rollouts)
    with timed("verbalizer"):
        gains = advantages(rewards, settings.group_size)
        figures = policy.learn(rollouts, gains, reference, is_first_step=at.step == 0)
    with timed("reconstructor"):
        figures |= critic.learn(list(readings.values()))
    return figures | {
        "reward": rewards.mean().item(),
        "malformed": 1 - len(readings) / len(rollouts),
        "length": statistics.fmean(rollout.length for rollout in rollouts),
    }


def reinforce(job: RlJob) -> None:
    settings, folder, pay = job.settings, RunFolder(job), Rewards(job.settings)
    if (at := folder.saved).step >= job.steps:
        say(f"no step is left: {settings.save} has taken {at.step:,}. Raise --train-iters.")
        return
    for half in (job.verbalizer, job.reconstructor):  # refuses a layout that either cannot take
        megatron_args(half.source.architecture, settings.layout)
    alarm = Alarm(math.inf if settings.save_interval else settings.save_minutes)

    with Logbook(job, at.step) as log, alarm.restoring_handlers(), without_progress():
        halves = policy, critic = Policy(job), Critic(job)
        folder.load(halves)
        policy.start_engine()
        if at.step == 0:
            log.held_out(0, evaluate(job, policy, critic))
        alarm.set()
        while at.step < job.steps:
            try:
                figures = take_step(job, policy, critic, pay, at, seconds := Stopwatch())
            except StepRefused:
                folder.save(halves, at, keep=False)
                raise
            at = at.after(settings.global_batch_size, settings.rollouts)
            log.step(at.step, figures, seconds)

            is_last = at.step == job.steps
            if is_last or at.step % settings.eval_interval == 0:
                log.held_out(at.step, evaluate(job, policy, critic))
            keep = is_last or at.step % (settings.save_interval or math.inf) == 0
            if alarm.rings(at.step) or keep:
                folder.save(halves, at, keep=keep)
                alarm.restart_clock()
            if alarm.stopped_by:
                raise alarm.stop()
