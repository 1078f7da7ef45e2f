from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar, load_sidecar, save_sidecar
from nla_megatron.data.sidecar_schema import parse_scale
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import Marker

MODEL = """\
kind: nla_model
role: actor
d_model: 16
extraction:
  injection_scale: 80000.0
  layer_index: 20
tokens:
  injection_char: ㊗
  injection_token_id: 7
  injection_left_neighbor_id: 8
  injection_right_neighbor_id: 9
prompt_templates:
  actor: |-
    Look.

    <c>{injection_char}</c>
"""
EXPECTED = Sidecar(
    kind="model",
    role="av",
    d_model=16,
    extract_layer=20,
    injection_scale=80000.0,
    mse_scale=4.0,
    marker=Marker(7, 8, 9),
    injection_char="㊗",
    av_template="Look.\n\n<c>{injection_char}</c>",
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "nla_meta.yaml").write_bytes(data)
        return load_sidecar(tmp_path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        MODEL,
        MODEL.encode("utf-8-sig"),
        MODEL.encode("utf-16"),
        MODEL.replace("\n", "\r\n"),
        MODEL.replace("80000.0", "8e4"),
        MODEL.replace("80000.0", "'80000'").replace("16", "16.0"),
        MODEL.replace("actor", "av"),
        MODEL.replace("d_model: 16\nextraction:", "extraction:\n  d_model: 16"),
        yaml.safe_dump(yaml.safe_load(MODEL), default_flow_style=True),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "8e4", "numbers", "av", "nested width", "reordered"],
)
def test_a_sidecar_reads_the_same_however_it_was_saved(load, content):
    assert load(content) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "extraction: {layer_index: 0}",
        "extraction: {layer: 0}",
        "extraction_layer_index: 0",
        "critic: {extraction_layer_index: 0}",
        "critic: {num_hidden_layers: 0}",
        "ar: {num_hidden_layers: 0}",
    ],
)
def test_each_spelling_of_the_layer_holds_k(load, text):
    assert load(text).extract_layer == 0


def test_an_absent_scale_differs_from_a_raw_one(load):
    absent = load("d_model: 16")
    raw = load("d_model: 16\nextraction: {injection_scale: null, mse_scale: raw}")
    assert (absent.injection_scale, absent.scale_is_set, absent.mse_scale) == (None, False, 4.0)
    assert (raw.injection_scale, raw.scale_is_set, raw.mse_scale) == (None, True, None)
    assert absent.mode is None


@pytest.mark.parametrize(
    ("value", "scale"),
    [
        (150, 150.0),
        ("8e4", 8e4),
        ("sqrt_d_model", 3.0),
        (None, None),
        ("raw", None),
        ("None", None),
    ],
)
def test_each_form_of_a_scale_resolves(value, scale):
    assert parse_scale(value, 9) == scale


@pytest.mark.parametrize("value", [0, -1, "nan", "inf", True, "80,000", [1]])
def test_what_is_not_a_scale_is_refused(value):
    with pytest.raises(InputError, match="not a scale"):
        parse_scale(value, 9)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has none"),
        ("name: other", "none of a sidecar's keys"),
        ("kind: [", "line 1: not valid YAML"),
        ("kind: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (MODEL + "d_model: 32", "line 17 repeats the key 'd_model'"),
        (MODEL + "critic: {num_hidden_layers: 21}", "is 20 but critic.num_hidden_layers is 21"),
        (MODEL + "nla_megatron: {format_version: 2, new: 1}", "Upgrade nla-megatron"),
        (MODEL + "nla_megatron: {mode: both}", "mode: 'both' is not one of replace, add"),
        (MODEL + "nla_megatron: {mdoe: add}", "mdoe is not one of"),
        (MODEL.replace("  injection_left_neighbor_id: 8\n", ""), "left_neighbor_id is missing"),
        (MODEL.replace("16", "16.5"), "d_model: 16.5 is not a whole number"),
        ("extraction: {injection_scale: sqrt_d_model}", "needs d_model"),
        ("kind: nla_model\nstage: é".encode("latin-1"), "line 2: not UTF-8"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_bad_sidecar_is_refused_with_its_name_and_the_cause(load, content, cause):
    with pytest.raises(InputError, match=f"nla_meta.yaml.*{cause}"):
        load(content)


def test_every_path_that_stands_for_a_sidecar_finds_it(tmp_path):
    data = tmp_path / "a.parquet"
    assert find_sidecar(data) is find_sidecar(tmp_path) is None
    with pytest.raises(InputError, match=r"a\.parquet\.nla_meta\.yaml does not exist"):
        load_sidecar(data)
    save_sidecar(Sidecar(d_model=4), data)
    for path in (data, f"{data}@[1:5]", f"{data}.nla_meta.yaml", tmp_path, f"{tmp_path}@[:2]"):
        assert load_sidecar(path).d_model == 4


def test_data_kept_in_a_checkpoint_does_not_speak_for_it(tmp_path):
    save_sidecar(Sidecar(d_model=4), tmp_path / "a.parquet")
    (tmp_path / "config.json").touch()
    assert find_sidecar(tmp_path) is None


def test_a_new_model_folder_may_have_a_dot_in_its_name(tmp_path):
    save_sidecar(EXPECTED, tmp_path / "qwen2.5")
    assert load_sidecar(tmp_path / "qwen2.5" / "nla_meta.yaml") == EXPECTED


def test_shards_must_agree(tmp_path):
    save_sidecar(Sidecar(extract_layer=3, row_count=5), tmp_path / "a.parquet")
    save_sidecar(Sidecar(extract_layer=3, row_count=6), tmp_path / "b.parquet")
    assert load_sidecar(tmp_path).extract_layer == 3
    save_sidecar(Sidecar(extract_layer=4), tmp_path / "c.parquet")
    with pytest.raises(
        InputError, match=r"extract_layer is 3 in .*a\.parquet.* but 4 in c\.parquet"
    ):
        load_sidecar(tmp_path)


def maybe(strategy):
    return st.none() | strategy


@settings(max_examples=40)
@given(
    st.builds(
        Sidecar,
        kind=st.sampled_from(["dataset", "model"]),
        role=maybe(st.sampled_from(["av", "ar"])),
        d_model=st.integers(1, 8192),
        extract_layer=maybe(st.integers(0, 80)),
        injection_scale=maybe(st.floats(1e-6, 1e20)),
        scale_is_set=st.booleans(),
        mse_scale=maybe(st.floats(1e-6, 1e6)),
        mse_is_raw=st.just(True),
        marker=maybe(st.builds(Marker, *[st.integers(0, 300_000)] * 3)),
        injection_char=maybe(st.text(min_size=1, max_size=1)),
        critic_suffix_ids=maybe(st.lists(st.integers(0, 9))),
        av_template=maybe(st.text(min_size=1)),
        ar_template=maybe(st.text(min_size=1)),
        base_model=maybe(st.text(min_size=1)),
        mode=maybe(st.sampled_from(["replace", "add"])),
        inject_layer=maybe(st.integers(0, 3)),
        fve_baseline=maybe(st.floats(0, 2)),
    )
)
def test_what_is_saved_is_what_is_loaded(tmp_path_factory, sidecar):
    folder = tmp_path_factory.mktemp("saved")
    save_sidecar(sidecar, folder)
    assert load_sidecar(folder) == sidecar


def test_a_dataset_keeps_to_the_keys_that_other_readers_accept(tmp_path):
    history = {"corpus": "web", "dataset_id": "run-1", "created_by": "me"}
    dataset = replace(EXPECTED, kind="dataset", mode="add", provenance=history)
    save_sidecar(dataset, tmp_path / "a.parquet")
    document = yaml.safe_load((tmp_path / "a.parquet.nla_meta.yaml").read_text())
    assert set(document["extraction"]) == {
        *("base_model", "d_model", "layer_index", "norm"),
        *("corpus", "corpus_slice", "positions_per_doc"),
    }
    assert document["nla_megatron"]["mode"] == "add"
    loaded = load_sidecar(tmp_path / "a.parquet")
    assert history.items() <= loaded.provenance.items()

    save_sidecar(replace(loaded, kind="model"), tmp_path / "model")
    assert load_sidecar(tmp_path / "model").provenance == {"trained_on": ["run-1"]}


@pytest.mark.parametrize("own", [False, True])
def test_a_checkpoint_and_its_latest_iteration_have_one_sidecar(tmp_path, own):
    (iteration := tmp_path / "iter_0000007").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")
    save_sidecar(Sidecar(mode="replace"), tmp_path)
    if own:
        save_sidecar(Sidecar(mode="add"), iteration)
    wanted = "add" if own else "replace"
    assert load_sidecar(tmp_path).mode == wanted  # a script may load Megatron's older format
    (iteration / ".metadata").touch()
    assert load_sidecar(tmp_path).mode == load_sidecar(iteration).mode == wanted


def test_recorded_fields_win_and_gaps_are_filled():
    merged = Sidecar(extract_layer=0, mode="add").over(EXPECTED)
    assert merged == replace(EXPECTED, extract_layer=0, mode="add")


def test_a_recorded_raw_scale_wins():
    merged = Sidecar(scale_is_set=True, mse_is_raw=True).over(EXPECTED)
    assert (merged.injection_scale, merged.mse_scale) == (None, None)
    assert Sidecar().over(merged) == merged


def test_one_marker_never_takes_the_text_of_another():
    assert Sidecar(marker=Marker(1, 2, 3)).over(EXPECTED).injection_char is None
    assert Sidecar(injection_char="ω").over(EXPECTED).marker is None
