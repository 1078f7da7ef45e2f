import pytest
import torch

from nla_megatron.cli import rl, run_command, score
from nla_megatron.errors import InputError
from nla_megatron.runtime.memory import explaining_shortage

TORCH_SAYS = (
    "CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 23.55 GiB of "
    "which 1.06 GiB is free. Of the allocated memory 21.90 GiB is allocated by PyTorch."
)
COMMANDS = {
    rl: "rl --nla-verbalizer a --nla-reconstructor b --nla-data c --save d",
    score: "score a b",
}


@pytest.mark.parametrize("command", COMMANDS, ids=["rl", "score"])
def test_running_out_says_what_was_needed_and_names_only_the_commands_own_flags(
    command, monkeypatch
):
    def run(args):
        raise torch.OutOfMemoryError(TORCH_SAYS)

    monkeypatch.setattr(command, "run", run)
    name, *arguments = COMMANDS[command].split()
    with pytest.raises(InputError, match=r"2\.50 GiB.* 1\.06 GiB is free\. To need less") as caught:
        run_command(name, arguments)
    assert "--tensor-model-parallel-size" in str(caught.value)
    assert ("--micro-batch-size" in str(caught.value)) == (command is rl)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torchs_own_message_has_what_was_asked_for_and_what_was_free():
    with pytest.raises(InputError, match=r"1024\.00 GiB.* is free\."), explaining_shortage():
        torch.empty(2**40, dtype=torch.uint8, device="cuda")
