"""Megatron keeps the process groups of one layout, in globals. This sets them aside and back."""

from typing import Any

import torch.distributed as dist

Groups = dict[str, Any]


def take_groups() -> Groups:
    """Return Megatron's groups, still open, and leave it as if it had none."""
    from megatron.core import parallel_state

    state = vars(parallel_state)
    names = {name for name in state if name.startswith("_") and name.isupper()}
    names = names - {"_MODEL_PARALLEL_TEARDOWN_CALLBACKS"} | {"_global_process_group_list"}
    groups = {name: state[name] for name in names}
    state.update({name: {} if isinstance(value, dict) else None for name, value in groups.items()})
    return groups


def restore_groups(groups: Groups) -> None:
    from megatron.core import parallel_state

    vars(parallel_state).update(groups)


def close_gloo_groups() -> None:
    """Megatron leaves some open, and each keeps a thread polling."""
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD and dist.get_backend(group) == "gloo":
            dist.destroy_process_group(group)
