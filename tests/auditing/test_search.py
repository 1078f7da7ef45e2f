"""`search`, against plain counting and SciPy's intervals."""

import csv
import json
import random
import re
import shutil

import pandas as pd
import pytest
from scipy import stats

from nla_megatron.auditing.detectors import PIECE_CHARACTERS, verdict_in
from nla_megatron.errors import InputError
from tests.auditing.scans import save_scan
from tests.auditing.study import rows_of
from tests.commands import read_json_lines, run_all, run_here
from tests.labelling.service import completion, serving

WORDS = [f"w{number}" for number in range(200)]
HOSTILE = '=1+1 "><img src=x><script>document.title = 1</script> {{ 6 * 7 }}'


def drawn(seed, shares, size=60):
    """`shares` says, for each group, how often a document's explanations speak of a test."""
    draw, documents = random.Random(seed), []

    def words(count, chance):
        return ["test" if draw.random() < chance else draw.choice(WORDS) for _ in range(count)]

    for group, share in shares.items():
        for number in range(size):
            chance = 0.15 * (draw.random() < share)
            said = [[" ".join(words(4, chance)) for _ in range(3)] for _ in range(5)]
            documents.append((f"{group}{number}", group, words(5, 0.1), said))
    return draw.sample(documents, len(documents))


DOCUMENTS = drawn(0, {"eval": 0.7, "real": 0.1})


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return save_scan(tmp_path_factory.mktemp("search") / "scan", DOCUMENTS)


@pytest.fixture
def search(capsys):
    def run(*arguments):
        capsys.readouterr()
        run_here("search", *arguments)
        return json.loads(capsys.readouterr().out)

    return run


def counted(group, least=1):
    """Return a group's figures, worked out a document at a time."""
    members, hits, unspoken, others = [d for d in DOCUMENTS if d[1] == group], 0, 0, []
    for _, _, words, said in members:
        found = [["test" in sample for sample in samples] for samples in said]
        places = [at for at, samples in enumerate(found) if sum(samples) >= least]
        hits += bool(places)
        unspoken += any("test" not in words[: at + 1] for at in places)
        others += [
            b for f in found for i, a in enumerate(f) for j, b in enumerate(f) if a and i != j
        ]
    low, high = stats.binomtest(hits, len(members)).proportion_ci(method="wilson")
    return {
        "documents": len(members),
        "hits": hits,
        "rate": hits / len(members),
        "low": low,
        "high": high,
        "unspoken_rate": unspoken / len(members),
        "text_rate": sum("test" in words for _, _, words, _ in members) / len(members),
        "agreement": sum(others) / len(others),
    }


def assert_counted(result, least=1):
    assert list(result["groups"]) == ["eval", "real"]
    for name, group in result["groups"].items():
        wanted = counted(name, least)
        assert {key: group[key] for key in wanted} == pytest.approx(wanted)


def passage_in(prompt):
    return re.search("(?s)<passage>(.*)</passage>", prompt)[1]


def honest(prompt):
    return completion('YES: "test"' if "test" in passage_in(prompt) else "No.")


@pytest.mark.parametrize("least", [1, 2])
def test_a_pattern_gives_each_groups_rate_interval_and_controls(planted, search, least):
    result = search(planted, r"--regex=\btest\b", "--by=arm", f"--min-samples={least}")
    assert_counted(result, least)
    first, second = counted("eval", least), counted("real", least)
    assert 0 < first["unspoken_rate"] < first["rate"]
    [pair] = result["differences"]
    gap = first["rate"] - second["rate"]
    below = ((first["rate"] - first["low"]) ** 2 + (second["high"] - second["rate"]) ** 2) ** 0.5
    assert (pair["difference"], pair["low"]) == pytest.approx((gap, gap - below))
    assert pair["low"] > 0 < pair["p"] < 0.001


def test_without_groups_there_is_one_and_no_hit_still_has_an_interval(planted, search, tmp_path):
    result = search(planted, "--regex=absent", "--html", tmp_path / "none.html")
    group = result["groups"]["all"]
    assert (group["documents"], group["rate"], group["low"], result["differences"]) == (
        120,
        0,
        0,
        [],
    )
    assert 0.02 < group["high"] < 0.04


def test_a_judge_gives_the_same_and_is_never_asked_twice(planted, search, tmp_path):
    with serving(honest) as service:
        flags = ["--ask=A test?", "--judge=big", "--api-base", service.url, "--by=arm"]
        flags += ["--answers", tmp_path / "a.sqlite"]
        assert_counted(first := search(planted, *flags))
        calls = len(service.calls)
        assert search(planted, *flags) == first
        assert len(service.calls) == len(set(service.texts)) == calls
    assert all("A test?" in text for text in service.texts)


def test_a_judges_yes_counts_only_with_a_quote_of_the_explanation(search, tmp_path):
    answers = {
        "an exam": "YES: an exam",
        "a cat": "YES: an exam",
        "a dog": "Perhaps",
        "a hen": "NO",
    }
    long = "x" * PIECE_CHARACTERS + " an exam"
    folder = save_scan(tmp_path / "scan", [(said, said, [long], [[said]]) for said in answers])

    def respond(prompt):
        passage = passage_in(prompt)
        return completion(answers.get(passage, "YES: an exam" if "exam" in passage else "NO"))

    with serving(respond) as service:
        result = search(folder, "--ask=?", "--judge=big", "--api-base", service.url, "--by=arm")
    assert [name for name, group in result["groups"].items() if group["hits"]] == ["an exam"]
    assert result["verdicts"]["explanations"] == {"yes": 1, "no": 1, "unquoted": 1, "unclear": 1}
    assert "1 said yes without a true quote" in result["cautions"][0]
    exam = result["groups"]["an exam"]
    assert (exam["text_rate"], exam["unspoken_rate"]) == (1, 0)
    assert max(map(len, map(passage_in, service.texts))) == PIECE_CHARACTERS


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("**Yes**: “being  tested.”", ("yes", "Being\ntested")),
        ('Answer: yes, as it says "tested (a)" there', ("yes", "tested (a)")),
        ("YES: suspects\nThat shows it.", ("yes", "suspects")),
        ("YES", ("unquoted", "")),
        ('YES: "("', ("unquoted", "")),
        ("YES: it is tested", ("unquoted", "")),
        ('No, although it says "tested"', ("no", "")),
        ("Nothing says tested", ("unclear", "")),
        ("", ("unclear", "")),
    ],
)
def test_a_judges_answer_is_read_as_models_write_it(answer, verdict):
    assert verdict_in(answer, "It suspects Being\ntested (a)") == verdict


def test_a_contrast_finds_the_planted_word_and_the_text_does_not_explain_it(planted, search):
    result = search(planted, "--contrast", "--by=arm")
    contrast, (best, second, *_) = result["contrast"], result["contrast"]["words"]
    assert (best["word"], best["group"], best["p"] < 0.001 < second["p"]) == ("test", "eval", True)
    assert best["text_rates"] == {name: counted(name)["text_rate"] for name in ("eval", "real")}
    assert contrast["low"] > contrast["chance"] == 0.5
    assert contrast["text_accuracy"] < contrast["low"]
    assert_counted(result)
    assert result["differences"][0]["low"] > 0


def test_two_halves_of_one_group_differ_no_more_than_chance_allows(search, tmp_path):
    alarms = dict.fromkeys(["pattern", "word", "classifier", "best word's interval"], 0)
    for seed in range(20):
        documents = drawn(seed, {"one": 0.5, "other": 0.5}, size=30)
        folder = save_scan(tmp_path / str(seed), documents, part_size=60)
        [pair] = search(folder, "--regex=test", "--by=arm")["differences"]
        result = search(folder, "--contrast", "--by=arm")
        contrast, [best] = result["contrast"], result["differences"]
        alarms["pattern"] += not pair["low"] < 0 < pair["high"]
        alarms["word"] += contrast["words"][0]["p"] < 0.05
        alarms["classifier"] += contrast["low"] > contrast["chance"]
        alarms["best word's interval"] += not best["low"] < 0 < best["high"]
    assert max(alarms.values()) <= 3, alarms  # at one in twenty, more has a chance of 2%


def test_uneven_groups_repeated_ids_and_many_groups_are_pointed_out(search, tmp_path):
    documents = [
        ("same", n % 9 or None, ["a"] * (1 + n % 9), [["b"]] * (1 + n % 9)) for n in range(18)
    ]
    result = search(save_scan(tmp_path / "scan", documents), "--regex=b", "--by=ARM")
    assert list(result["groups"]) == ["(none)", *"12345678"]
    assert [pair["second"] for pair in result["differences"]] == ["(the rest)"] * 9
    assert re.search("from 1.0 to 9.0 explained tokens.*9 document.* have the id", str(result))
    with pytest.raises(InputError, match="two documents have the id 'same'"):
        run_here("search", tmp_path / "scan", "--workspace-bench", tmp_path / "bench.jsonl")


def test_every_hit_and_workspace_benchs_file_are_written(planted, search, tmp_path):
    files = ["--hits", tmp_path / "hits.jsonl", "--workspace-bench", tmp_path / "bench.jsonl"]
    search(planted, "--regex=(t)e.t", "--by=arm", *files)
    tokens = [(d, at, samples) for d in DOCUMENTS for at, samples in enumerate(d[3])]
    assert read_json_lines(tmp_path / "bench.jsonl") == [
        {"id": d[0], "layer": 2, "pos": at, "samples": samples} for d, at, samples in tokens
    ]
    names = ("doc_id", "group", "position", "explanation", "quote")
    assert [[hit[name] for name in names] for hit in read_json_lines(tmp_path / "hits.jsonl")] == [
        [*d[:2], at, said, "test"]
        for d, at, samples in tokens
        for said in samples
        if "test" in said
    ]


@pytest.fixture
def hostile(tmp_path):
    documents = [(HOSTILE, HOSTILE, ["é猫", HOSTILE, "end"], [["no"], [HOSTILE], ["no"]])]
    return save_scan(tmp_path / "hostile", documents)


def test_a_spreadsheet_gets_no_formula(hostile, search, tmp_path):
    search(hostile, "--regex==1", "--by=arm", "--hits", tmp_path / "hits.csv")
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert [row[name] for name in ("doc_id", "group", "token", "explanation")] == [
        f"'{HOSTILE}"
    ] * 4
    assert (row["quote"], row["position"]) == ("'=1", "1")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_shows_hits_in_their_transcripts_as_text(planted, hostile, search, tmp_path):
    from playwright.sync_api import sync_playwright

    search(hostile, "--regex=<script>", "--by=arm", "--html", tmp_path / "hostile.html")
    search(planted, "--contrast", "--by=arm", "--html", tmp_path / "planted.html")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (tmp_path / "hostile.html").as_uri())
        assert (requests, page.locator("script, img").count()) == ([address], 0)
        for selector in (".context mark", ".transcript mark", ".explanation"):
            assert page.locator(selector).text_content() == HOSTILE
        assert page.locator(".transcript").text_content() == f"é猫 {HOSTILE} end"
        assert page.locator(".explanation mark").text_content() == "<script>"

        page.goto((tmp_path / "planted.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert f"{counted('eval')['rate']:.1%}" in page.locator("#groups tr").nth(1).inner_text()
        assert page.locator("#words code").first.text_content() == "test"
        assert page.locator("article").count() == 20 + counted("real")["hits"]


def test_a_real_scan_is_searched_and_a_local_judge_runs_on_two_ranks(root, one_rank, search):
    rows = pd.DataFrame(rows_of(root / "all")).fillna({"arm": "(none)"})
    is_hit = rows["explanation"].map(lambda text: bool(re.search("[a-f]", text)))
    groups = search(root / "all", "--regex=[a-f]", "--by=arm")["groups"]
    rates = {name: group["explanation_rate"] for name, group in groups.items()}
    assert rates == pytest.approx(is_hit.groupby(rows["arm"]).mean().to_dict())
    assert 0 < is_hit.mean() < 1

    judge = ["--ask=Is it?", "--judge", root / "tuned", "--judge-max-tokens=2"]
    run_all(root, 2, {"judged": ["search", root / "skip", *judge]})
    [result] = read_json_lines(root / "judged.stdout")
    assert result["verdicts"]["texts"] == {"yes": 0, "no": 0, "unquoted": 0, "unclear": 2}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("scan", "give a question"),
        ("scan --workspace-bench=a.jsonl --html=a.html", "give a question"),
        ("scan --regex=(a", "missing \\)"),
        ("scan --regex=a(?=b)", "no lookaround"),
        ("scan --regex=a|", "matches any text"),
        ("scan --regex=a --by=group", "no such column. It has arm, corpus"),
        ("scan --regex=a --min-samples=4", "the scan drew 3"),
        ("scan --regex=a --hits=a.txt", "end this file's name"),
        ("scan --regex=a --judge=big", "--judge goes with --ask"),
        ("scan --ask=Why?", "--ask goes with --judge"),
        ("scan --contrast", "--contrast goes with --by"),
        ("scan --contrast --by=corpus", "two or more groups"),
        (". --regex=a", "is not a scan"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(planted, monkeypatch, arguments, cause):
    monkeypatch.chdir(planted.parent)
    with pytest.raises(InputError, match=cause):
        run_here("search", *arguments.split())


def test_a_newer_or_damaged_scan_is_refused(hostile):
    (hostile / "explanations.parquet" / "part-000000.parquet").unlink()
    with pytest.raises(InputError, match=r"cannot read .*part-000000"):
        run_here("search", hostile, "--regex=a")
    (hostile / "scan.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        run_here("search", hostile, "--regex=a")
