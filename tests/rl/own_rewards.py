"""Rewards as a user would write them. Some are also a test's hand inside a running job."""

import itertools
import math
import os
import random
import signal
import time
from pathlib import Path

_steps = itertools.count(1)


def by_length(rollouts, rewards):
    return [rollout.length for rollout in rollouts]


def by_place(rollouts, rewards):
    return range(len(rollouts))


def shuffled(rollouts, rewards):
    others = random.Random(next(_steps)).sample(rewards, len(rewards))
    return [other - own for other, own in zip(others, rewards, strict=True)]


def not_finite(rollouts, rewards):
    return [*rewards[1:], math.nan]


def too_few(rollouts, rewards):
    return [0]


def fails(rollouts, rewards):
    return [rollout.row["no such column"] for rollout in rollouts]


def killed_while_saving(rollouts, rewards):
    """After step 4, with the verbalizer's half whole and the reconstructor's not."""
    from tests.training.runs import kill_during_second_save

    if next(_steps) == 4:
        kill_during_second_save()
    return [0] * len(rollouts)


def terminated(rollouts, rewards):
    if next(_steps) == 3:
        os.kill(os.getpid(), signal.SIGTERM)
    return [0] * len(rollouts)


def not_finite_later(rollouts, rewards):
    return [0 if next(_steps) < 2 * len(rollouts) + 1 else math.inf for _ in rollouts]


def collapsing(rollouts, rewards):
    """From step 4 on, all explanations get the same."""
    return [0] * len(rollouts) if next(_steps) < 4 else [-reward for reward in rewards]


def ruinous(rollouts, rewards):
    """From step 7 on, it favours the worst of the answers that are well formed."""
    weight = -2 * (next(_steps) >= 7)
    pairs = zip(rollouts, rewards, strict=True)
    return [weight * (reward + 10 * (not rollout.is_well_formed)) for rollout, reward in pairs]


def breaking_the_last_evaluation(rollouts, rewards):
    from nla_megatron.rl import loop

    if next(_steps) == 6:
        loop.evaluate = None
    return [0] * len(rollouts)


def waiting(rollouts, rewards):
    """Hold step 2 until the test has done something beside the run."""
    if next(_steps) == 2:
        (gate := Path(os.environ["GATE"])).touch()
        while gate.exists():
            time.sleep(0.05)
    return [0] * len(rollouts)
