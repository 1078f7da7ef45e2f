"""A pair for several layers, in the page and in a scan, beside Hugging Face's forward passes."""

import contextlib
import json
import re
import shutil

import pandas as pd
import pytest
from playwright.sync_api import expect

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from tests.explorer import reference, study
from tests.explorer.restarts import Restartable
from tests.explorer.study import NEW_TOKENS
from tests.explorer.tabs import ENDLESS, numbers
from tests.launch import python
from tests.tiny import TEMPLATE, WIDTH, tiny_sidecar
from tests.verbalizers import Reference, chat

LAYERS, SHOWN, TEXT = (0, 1, 2), 1, "abc"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The scan is by a copy of the verbalizer, which has another name and is the same model."""
    study.save_models(folder := tmp_path_factory.mktemp("layers"))
    common = {"kind": "model", "layers": LAYERS, "base_model": str(folder / "base")}
    prompt = {"av_template": f"Block {{layer}}: {TEMPLATE}", "extract_layer": None}
    for name in study.VERBALIZERS:
        save_sidecar(tiny_sidecar(**common, **prompt), folder / name)
    template = "{layer}<t>{explanation}</t> means"
    save_sidecar(Sidecar(**common, role="ar", d_model=WIDTH, ar_template=template), folder / "ar")
    shutil.copytree(folder / "av", folder / "moved")
    (folder / "corpus.txt").write_text(TEXT)
    flags = [f"--nla-extract-layer={SHOWN}", f"--reconstructor={folder / 'ar'}", "--nla-fp32"]
    flags += ["--at=all", "--temperature=0", f"--max-new-tokens={NEW_TOKENS}"]
    command = ["scan", folder / "moved", folder / "corpus.txt", f"--output={folder / 'scan'}"]
    python("-m", "nla_megatron", *command, *flags)
    return folder


@pytest.fixture(scope="module")
def restartable(folder):
    with contextlib.closing(Restartable(folder, folder)) as server:
        yield server


@pytest.fixture
def tab(new_tab, restartable):
    return new_tab(restartable.running_with(layer=SHOWN, scan="scan").url).limit().settle()


def theirs(folder, text, layer):
    """Return the explanation of the last token at one block, and its cosine."""
    vector = reference.vector_after(folder, text, layer)
    prompt = chat(f"Block {layer}: {TEMPLATE.format(injection_char='<INJECT>')}")
    said = Reference(folder / "av").text(prompt, [vector.numpy()], new=NEW_TOKENS).strip()
    return said, reference.cosine(folder, said, text, layer=layer, tag=str(layer))


def test_a_token_is_explained_and_scored_from_the_first_block_to_the_last(
    tab, new_tab, folder, tmp_path
):
    said, cosines = map(list, zip(*(theirs(folder, "ab", layer) for layer in LAYERS), strict=True))
    assert len(set(said)) == len(LAYERS)

    def check():
        expect(tab["#layers .block"]).to_have_text([f"Block {layer}" for layer in LAYERS])
        assert tab.words("#layers") == said
        assert numbers(tab["#layers .cosine"]) == pytest.approx(cosines, abs=6e-4)
        expect(tab["#explain-layers"]).to_be_hidden()

    assert tab.read(TEXT).click(1).wait_for_cards(1) == [said[SHOWN]]
    tab.press("#explain-layers")
    check()
    expect(tab.click(2)["#layers li"]).to_have_count(0)
    tab.reload().click(1)
    check()
    page, saved = new_tab(tab.save("html", tmp_path).as_uri()), tab.saved(tmp_path)
    rows = page["tr:has(th:text-matches('^Block')) .words"].all_text_contents()
    assert [row.removesuffix(" cut off") for row in rows] == said
    tab.press("#clear").open(saved).click(1)
    check()


def test_stopping_keeps_no_half_written_block_and_can_be_made_up_for(tab):
    tab.read(TEXT).click(0).limit(ENDLESS)["#explain-layers"].click()
    expect(tab["#layers .writing"]).to_have_count(len(LAYERS))
    expect(tab.press("#explain-layers")["#layers li"]).to_have_count(0)
    expect(tab.limit().press("#explain-layers")["#layers li"]).to_have_count(len(LAYERS))


def test_a_scan_reads_the_named_block_and_knows_its_models_by_their_weights(tab, folder, tmp_path):
    rows = pd.read_parquet(folder / "scan" / "explanations.parquet").query("position > 0")
    said, cosines = zip(*(theirs(folder, TEXT[:end], SHOWN) for end in (1, 2, 3)), strict=True)
    assert (set(rows.layer), tuple(rows.explanation)) == ({SHOWN}, said)
    assert rows.cosine.tolist() == pytest.approx(cosines, abs=1e-4)

    tab.press("#transcripts .name").click(2).press("#explain-layers")
    expect(tab["#changes"]).to_be_hidden()
    expect(tab[".card .origin"]).to_contain_text("From a scan by")
    last = tab.saved(tmp_path)[2]
    makers = json.loads((folder / "scan" / "scan.json").read_text())["makers"]
    own = last["layers"][0]
    ids = [own["made"]["subject"], own["made"]["verbalizer"], own["scored_by"]]
    assert [makers[role]["id"] for role in ("vectors", "verbalizer", "reconstructor")] == ids


def test_other_weights_under_a_scans_name_are_not_taken_for_its_verbalizer(
    new_tab, restartable, folder
):
    shutil.copytree(folder / "other_av", folder / "moved", dirs_exist_ok=True)
    tab = new_tab(restartable.running_with(av="moved", layer=SHOWN, scan="scan").url).settle()
    tab.press("#transcripts .name").click(0)
    expect(tab["#changed li"]).to_have_text([re.compile(r"by \S+/moved .* is \S+/moved")])
    expect(tab["#layering"]).to_be_hidden()
