import re

from hypothesis import example, given
from hypothesis import strategies as st

from nla_megatron.injection.sites import Marker, prompt_sites


@given(st.lists(st.sampled_from(["LMR", "LM", "M", "MR", "L", "R", "x"])).map("".join))
@example("LMMMR")
@example("")
def test_each_marker_of_a_run_between_the_neighbours_is_a_site(text):
    expected = [at for run in re.finditer("(?<=L)M+(?=R)", text) for at in range(*run.span())]
    assert prompt_sites(list(map(ord, text)), Marker(*map(ord, "MLR"))) == expected
