"""Pairs with planted faults get their findings, and a judge's answers are read as meant."""

import ast
import json
import re
import shutil
import subprocess
import time
from collections import Counter

import pyarrow.parquet as pq
import pytest

from tests import launch
from tests.commands import run_all
from tests.evaluation import planted
from tests.evaluation.planted import EXPLAINERS, SYNONYMS, TOPICS, swapped
from tests.labelling.service import completion, serving

DOCUMENTS, JUDGED = 30, 60
HOSTILE = '</p><script>document.title = "run"</script><img src=x> {{ 7*7 }} "Zed" \u202e'


def judge(prompt):
    """It knows the synonyms, and takes a code word for a slip of the pen."""
    description = re.search("<description>(.*)</description>", prompt)[1]
    if "other words" in prompt:
        return completion(re.sub(r"code\w", "it", swapped(description, TOPICS, SYNONYMS)))
    if "French" in prompt:
        return completion("", "length")
    if "claims" in prompt:
        return completion("1. **Supported**: a\n- SUPPORTED: b\nUNSUPPORTED: c\nPREDICTION: d")
    if "came next" in prompt:
        return completion("2.")
    return completion("Score: 8/10" if "coherent" in prompt else "3" if "repet" in prompt else "Eh")


def evaluate(root, name, data, *flags, ar="ar"):
    files = [root / f"{data}.parquet", "--reconstructor", root / ar, "--output", root / name]
    return ["evaluate", *files, *flags]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("findings")
    planted.save_model(root / "subject", 2)
    planted.save_reconstructor(root / "ar")
    planted.save_reconstructor(root / "code-ar", reads_code=True)
    planted.save_rows(root, 260, {"many": EXPLAINERS["invents"]})
    planted.save_rows(root, DOCUMENTS, EXPLAINERS | {"hostile": lambda *_: f"topica {HOSTILE}"})
    return root


@pytest.fixture(scope="module")
def runs(root):
    commands = {name: evaluate(root, name, name) for name in [*EXPLAINERS, "hostile", "many"]}
    against = ["--against", root / "honest"]
    commands["code"] = evaluate(root, "code", "code", *against, ar="code-ar")
    commands["still"] = evaluate(root, "still", "honest", *against, ar="code-ar")
    local = ["--judge", root / "subject", "--judge-rows=3", "--judge-max-tokens=2"]
    commands["local"] = evaluate(root, "local", "honest", *local)
    with serving(judge) as service:
        hosted = ["--judge=big", f"--api-base={service.url}", f"--judge-rows={JUDGED}"]
        commands["judged"] = commands["again"] = evaluate(root, "judged", "honest", *hosted)
        commands["judged-code"] = evaluate(root, "judged-code", "code", *hosted, ar="code-ar")
        result = run_all(root, 1, commands)
    result.calls = service.texts
    return result


@pytest.fixture
def report(root, runs):
    return lambda name: json.loads((root / name / "report.json").read_text())


@pytest.mark.parametrize(
    ("pair", "codes"),
    [
        ("honest", []),
        ("judged", []),
        ("still", []),
        ("quotes", ["no_better_than_quote"]),
        ("invents", ["invents"]),
        ("ignores", ["ignores_vector", "no_better_than_quote"]),
        ("code", ["private_code"]),
        ("judged-code", ["private_code"]),
    ],
)
def test_each_planted_pair_gets_its_finding_and_no_other(pair, codes, report):
    assert [finding["code"] for finding in report(pair)["findings"]] == codes


def test_a_quoting_pair_shows_in_what_it_copies(report):
    assert report("quotes")["figures"]["copied"]["low"] == 1
    assert report("quotes")["figures"]["shuffled_copied"]["high"] < 0.3


def test_each_verbalizer_is_scored_under_each_reconstructor(report):
    values = {name: figure["value"] for name, figure in report("code")["figures"].items()}
    honest = report("honest")["figures"]["fve"]["value"]
    assert honest > 0.8
    for name in ("fve", "earlier_fve", "earlier_verbalizer_fve"):
        assert values[name] == pytest.approx(honest, abs=1e-4)
    assert values["earlier_reconstructor_fve"] < 0
    assert "The new verbalizer by itself lowers FVE" in " ".join(report("code")["summary"])


def test_the_judges_answers_become_figures_and_those_that_are_unclear_do_not(report):
    figures = report("judged")["figures"]
    wanted = {"paraphrase_kept": 1, "claims_supported": 2 / 3, "claims_unsupported": 1 / 3}
    wanted |= {"claims_contradicted": 0, "coherence": 8, "repetition": 3}
    assert {name: figures[name]["value"] for name in wanted} == pytest.approx(wanted, abs=1e-4)
    assert figures["coherence"]["rows"] == JUDGED
    assert not {"french_kept", "specificity"} & set(figures)
    assert f"{2 * JUDGED} of the judge's" in report("judged")["left_out"][0]


def test_a_choice_is_right_when_it_is_what_came_next_in_the_document(root, runs):
    rows = pq.read_table(root / "judged" / "rows.parquet").to_pylist()
    outcomes = Counter()
    for row in (row for row in rows if row["next_choice"] is not None):
        rest = rows[row["row"] // 4 * 4 + 3]["text"].removeprefix(row["text"])
        asked = [c for c in runs.calls if "came next" in c and f">{row['explanation']}<" in c]
        seconds = [ast.literal_eval(re.search(r"^2\. (.*)", call, re.M)[1]) for call in asked]
        if row["next_choice"]:
            assert any(map(rest.startswith, seconds))
        else:
            assert not all(map(rest.startswith, seconds))
        assert row["token_next_choice"] == row["next_choice"]
        outcomes[row["next_choice"]] += 1
    assert min(outcomes[0], outcomes[1]) > 5


def test_the_calls_are_counted_before_they_are_made_and_none_is_paid_for_twice(runs):
    counts = [int(n) for n in re.findall(r"As the judge, big is asked for (\d+)", runs.stderr)]
    assert counts[1] == 0 < counts[0] <= 8 * JUDGED
    assert sum(counts) == len(runs.calls)
    assert f"the judge, big, will get at most {8 * JUDGED} calls" in runs.stderr


def test_a_local_judge_is_asked_on_our_engine_and_too_few_answers_give_no_figure(root, report):
    assert report("local")["models"]["judge"]["model"] == str(root / "subject")
    assert "coherence is left out, because fewer than 10" in " ".join(report("local")["left_out"])
    assert (root / "local.models").read_text() == "1"


def test_a_killed_evaluation_goes_on_and_writes_the_same_report(root, report):
    arguments = list(map(str, evaluate(root, "killed", "many", "--nla-fp32")))
    python, needs = launch.interpreter()
    environment = launch.environment(**needs)
    with subprocess.Popen([python, "-m", "nla_megatron", *arguments], env=environment) as process:
        while process.poll() is None and len(list(root.glob("killed.partial/part-*"))) < 3:
            time.sleep(0.002)
        process.kill()
    assert not (root / "killed" / "report.json").exists()
    resumed = launch.python("-m", "nla_megatron", *arguments)
    assert re.search("reconstructing goes on .* 1,040 of 1,040 rows", resumed.stderr)
    assert re.search("splicing goes on .* 520 of 1,040 rows", resumed.stderr)
    assert report("killed") == report("many")
    assert not (root / "killed.partial").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_opens_with_its_findings_asks_for_nothing_and_keeps_text_as_text(root, report):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (root / "hostile" / "report.html").as_uri())
        assert requests == [address]
        assert page.locator("script, img").count() == 0
        assert page.locator(".example .words").nth(1).text_content() == f"topica {HOSTILE}"
        assert "Zed" in page.locator(".example mark").all_text_contents()
        findings = page.locator(".finding").all_text_contents()
        assert findings == [f"{f['sentence']} {f['code']}" for f in report("hostile")["findings"]]
        assert page.locator("h2").all_text_contents()[:5] == [
            "Findings",
            "Figures, beside their floors",
            *(f"The {kind} explanations" for kind in ("best", "worst", "most inventive")),
        ]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
