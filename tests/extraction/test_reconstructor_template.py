"""A reconstructor's prompt that the user chooses."""

import pyarrow.parquet as pq
import pytest

from nla_megatron.data.sidecar_files import load_sidecar
from nla_megatron.prompts.templates import unwrap_explanation
from tests.commands import run_all, run_here
from tests.tiny import save_tiny_model


def test_it_is_recorded_and_each_row_follows_it(tmp_path):
    model, data = save_tiny_model(tmp_path / "model"), tmp_path / "data"
    (text := tmp_path / "text.txt").write_text("the.cat.sat.on.a.mat\nand.then.it.ran.off")
    flags = "--nla-extract-layer=1", "--held-out=0", "--reconstructor-template=... {explanation}"
    run_all(tmp_path, 1, {"run": ["extract", model, text, "--output", data, *flags]})
    responses = pq.read_table(data / "av_sft.parquet")["response"].to_pylist()
    prompts = pq.read_table(data / "ar_sft.parquet")["prompt"].to_pylist()
    assert prompts == [f"... {unwrap_explanation(response)}" for response in responses]
    sidecar = load_sidecar(data / "ar_sft.parquet")
    assert (sidecar.ar_template, sidecar.critic_suffix_ids) == ("... {explanation}", ())


@pytest.mark.parametrize(
    "template",
    ["Text:", " {explanation}", "a {explanation} {explanation}", "{layer} {explanation}"],
)
def test_one_that_cannot_work_is_refused(tmp_path, capsys, template):
    with pytest.raises(SystemExit):
        run_here("extract", "m", "t", "--output", tmp_path, "--reconstructor-template", template)
    assert "must have {explanation} once" in capsys.readouterr().err
