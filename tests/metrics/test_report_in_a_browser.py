import os

import pytest

from benchmarks.report import chromium, find_chromium
from tests.metrics import made_up
from tests.metrics.made_up import answer, evaluations, report, sample, sets, turn

IMAGE = "<img src=x onerror=window.ran=1>"
MARKUP = f"""</script><script>window.ran = 1</script>"'>{IMAGE}<!-- {{{{ 7 * 7 }}}} &amp;"""


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        give_up = pytest.fail if os.environ.get("JAXRL_TEST_NEEDS_BROWSER") else pytest.skip
        give_up("needs chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a file, which must ask for nothing else and log no error."""
    page, problems, requests, visited = browser.new_page(), [], [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def visit(path):
        visited.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert problems == []
    assert requests == visited


def test_markup_shows_as_text_and_does_not_run(visit, tmp_path):
    samples = [
        sample(prompt=[{"role": "user", "content": MARKUP}], answer=MARKUP, completion=MARKUP),
        sample(turns=[turn(observation=MARKUP, completion=MARKUP, continues=False)] * 2),
        sample(turns=[], completion="", failure=MARKUP, reward=None, advantage=None),
        sample(completion="\x00\ud800é"),
    ]
    run = made_up.run(tmp_path / IMAGE, [{MARKUP: 1}], [samples], data={"system_prompt": IMAGE})
    page = visit(report(run, made_up.run(tmp_path / "other")))

    def texts(selector):
        return page.locator(selector).all_inner_texts()

    assert texts(".completion") == [MARKUP] * 3 + ["\\x00\\ud800é"]
    assert texts(".observation") == [MARKUP] * 2
    assert texts(".failure") == texts(".answer") == [MARKUP]
    assert texts(".prompt") == [f"user: {MARKUP}"]
    assert ["new sequence" in text for text in texts(".turn")] == [False, True]
    assert texts("h1") == [IMAGE, "other"]
    assert IMAGE in texts(".differences")[0]
    page.get_by_text("other metrics").click()
    page.locator(".plot").hover()
    assert texts("#tip .name") == [f"{IMAGE}: {MARKUP}"]
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.evaluate("window.ran") is None


def test_names_and_answers_show_as_text_and_do_not_run(visit, tmp_path):
    step = {f"source/{MARKUP}/drawn": 1, f"reward/f/{MARKUP}": 1, f"critic/{MARKUP}": 1}
    trained = sample(source=MARKUP, metrics={MARKUP: 2})
    best = f"eval/{MARKUP}/accuracy"
    data = sets(MARKUP, IMAGE) | {"train": {MARKUP: ["rows.jsonl"]}}
    settings = {"data": data, "checkpoint": {"keep_best": best}}
    run = made_up.run(tmp_path, [step], [[trained]], **settings)
    first = answer(MARKUP, 0, prompt=IMAGE, completion=MARKUP, failure=MARKUP)
    episode = answer(MARKUP, 0, prompt=MARKUP, turns=[turn(observation=MARKUP, completion=MARKUP)])
    page = visit(report(evaluations(run, {0: {best: 1}}, {0: [first], 1: [episode]})))

    def texts(selector):
        return page.locator(selector).all_inner_texts()

    assert texts(".answers > .tabs button") == texts(".results td:first-child") == [MARKUP]
    assert texts(".answers .text:not(.answer)") == [MARKUP, IMAGE, *[MARKUP] * 4]
    assert f"No answers are shown for {IMAGE}." in texts(".answers > .note")[0]
    assert texts(".sources td:first-child") == texts(".source") == [MARKUP]
    assert texts(".metrics") == [f"{MARKUP} 2"]
    assert texts(".best-step .note") == [f"highest {best}: 100%"]
    titles = [f"critic/{MARKUP}", f"{MARKUP}: accuracy", f"reward/f/{MARKUP}"]
    assert set(titles) <= set(texts("figure h3"))
    page.locator("#evaluation .plot").hover()
    assert texts("#tip .name") == [best]
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.evaluate("window.ran") is None


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The report of four steps on two sources, with three evaluations of two sets."""
    steps = [
        {
            "source/code/drawn": step,
            "source/code/epoch": 0,
            "source/code/skipped": 0,
            "source/math/drawn": 3 * step,
            "source/math/epoch": step,
            "source/math/skipped": step + 1,
            "source/math/reward_mean": step / 10,
            "reward/judge/mean": 0.5,
            "reward/judge/accuracy": 7,
            "critic/loss": 1 / step,
            "train/margin": step,
            "perf/sample_seconds": 6,
            "perf/wait_seconds": 2,
            "perf/update_seconds": 1,
        }
        for step in range(1, 5)
    ]
    metrics = {
        step: {
            "eval/prompts": 3,
            "eval/accuracy": accuracy,
            "eval/aime/prompts": 2,
            "eval/aime/accuracy": accuracy,
            "eval/aime/accuracy_stderr": 0.125,
            "eval/single/prompts": 1,
            "eval/single/accuracy": 1,
        }
        for step, accuracy in {0: 0.25, 2: 0.75, 4: 0.5}.items()
    }
    answers = {
        step: [
            answer(name, row, correct=step + row > 2, completion=f"{name} {row} at {step}")
            for name, row in [("aime", 0), ("aime", 1), ("single", 0)]
        ]
        for step in metrics
    }
    settings = {"data": sets("aime", "single"), "checkpoint": {"keep_best": "eval/accuracy"}}
    run = made_up.run(tmp_path_factory.mktemp("mixture"), steps, **settings)
    return report(evaluations(run, metrics, answers))


def cells(page, table):
    rows = page.locator(f"{table} tr").all_inner_texts()
    return [[cell.strip() for cell in row.split("\t")] for row in rows]


def test_the_reader_picks_a_set_and_a_row_and_sees_its_answers_side_by_side(visit, mixture):
    page = visit(mixture)
    completions = page.locator(".answers .completion:visible")
    assert completions.all_inner_texts() == ["aime 0 at 0", "aime 0 at 2", "aime 0 at 4"]
    row = page.locator(".answers").get_by_role("button", name="1")
    row.click()
    assert completions.all_inner_texts() == ["aime 1 at 0", "aime 1 at 2", "aime 1 at 4"]
    assert page.locator("h4:visible").all_inner_texts() == ["Step 0", "Step 2 (best)", "Step 4"]
    verdicts = page.locator(".answers .score span:visible").all_inner_texts()
    assert verdicts == ["wrong", "correct", "correct"]
    assert [dot.get_attribute("class") for dot in row.locator("i").all()] == ["none", "all", "all"]
    boxes = [sample.bounding_box() for sample in page.locator(".answers .sample:visible").all()]
    assert len({box["y"] for box in boxes}) == 1
    assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"]
    page.get_by_role("button", name="single").press("Enter")
    assert completions.all_inner_texts() == ["single 0 at 0", "single 0 at 2", "single 0 at 4"]


def test_a_long_answer_shows_its_end(visit, tmp_path):
    long = answer(None, 0, completion="line\n" * 200)
    page = visit(report(evaluations(made_up.run(tmp_path), answers={0: [long]})))
    hidden = """box => {
        const text = new Range();
        text.selectNodeContents(box);
        const [all, seen] = [text.getBoundingClientRect(), box.getBoundingClientRect()];
        return [seen.top - all.top, all.bottom - seen.bottom];
    }"""
    above, below = page.locator(".answers .completion").evaluate(hidden)
    assert above > 1000
    assert below <= 0


def test_each_set_has_its_results_with_standard_errors_and_the_best_step(visit, mixture):
    page = visit(mixture)
    assert cells(page, ".results") == [
        ["Accuracy", "Rows", "Step 0", "Step 2 (best)", "Step 4"],
        ["aime", "2", "25% ± 12%", "75% ± 12%", "50% ± 12%"],
        ["single", "1", "100%", "100%", "100%"],
        ["all sets", "3", "25%", "75%", "50%"],
    ]
    aime, single = page.locator("#evaluation .plot").all()
    aime.hover()
    tip = page.locator("#tip").inner_text().splitlines()
    assert tip == ["eval/aime/accuracy", "75% ± 12.5%", "step 2"]
    height = "shape => shape.getBBox().height"
    band, line = (aime.locator(shape).evaluate(height) for shape in ("polygon", "polyline"))
    assert band / line == pytest.approx((0.875 - 0.125) / (0.75 - 0.25), rel=0.01)
    assert single.locator("polygon").count() == 0
    assert aime.locator(".best").evaluate("line => line.getBBox().x") == 50
    assert page.locator("#sources .best").count() == 0


def test_sources_rewards_and_an_algorithms_own_metrics_are_shown(visit, mixture):
    page = visit(mixture)
    assert cells(page, ".sources") == [
        ["Source", "Groups drawn", "Share", "Epoch", "Solved rows skipped", "Reward"],
        ["code", "4", "25%", "0", "0", "none → none"],
        ["math", "12", "75%", "4", "5", "0.15 → 0.35"],
    ]
    for title, values in {
        "Share of a step's draws": ["25%", "75%"],
        "Reward by source": ["0.2"],
        "reward/judge/accuracy": ["7"],
        "critic/loss": ["0.5"],
        "Margin": ["2"],
    }.items():
        page.get_by_role("img", name=title).hover()
        assert page.locator("#tip b").all_inner_texts() == values


def test_a_steps_time_is_stacked_with_its_waiting(visit, mixture):
    page = visit(mixture)
    assert cells(page, ".time")[:3] == [
        ["sampling", "16.0 s", "57.1%"],
        ["waiting for rewards and tools", "8.0 s", "28.6%"],
        ["updating", "4.0 s", "14.3%"],
    ]
    page.locator(".stacked .plot").hover()
    assert page.locator("#tip b").all_inner_texts() == ["4", "2", "1"]
    boxes = [area.bounding_box() for area in page.locator(".stacked polygon").all()]
    assert [box["height"] / boxes[2]["height"] for box in boxes] == pytest.approx([4, 2, 1], 0.01)
    assert boxes[1]["y"] + boxes[1]["height"] == pytest.approx(boxes[0]["y"], abs=0.1)


def test_sets_and_sources_fit_a_phone(visit, mixture):
    page = visit(mixture)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    last = page.locator(".answers .sample:visible").last
    last.scroll_into_view_if_needed()
    box = last.bounding_box()
    assert 0 < box["x"] < box["x"] + 180 < box["x"] + box["width"] < 360


def test_the_policy_stops_a_script_that_got_in(browser, tmp_path):
    path = report(made_up.run(tmp_path))
    path.write_text(path.read_text().replace("<main>", "<main><script>window.ran = 1</script>"))
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert page.locator("script").count() == 2
        assert page.evaluate("window.ran") is None


def test_a_stored_run_has_curves_and_samples(visit, tmp_path):
    page = visit(report(made_up.stored_run(tmp_path / "run")))
    titles = set(page.locator(".main h3").all_inner_texts())
    assert titles >= {"Reward", "Accuracy", "pass@k", "Length in tokens", "Entropy", "KL", "Loss"}
    assert "Sampler gap" in titles
    for name in ("reward/mean", "train/kl", "length/mean"):
        box = page.locator(f"[data-name='{name}'] polyline").bounding_box()
        assert box["width"] > 150
        assert box["height"] > 10
    assert page.locator(".ledger tr").last.inner_text().split() == ["drawn", "6"]

    assert page.locator(".sample:visible").count() == 16
    page.get_by_role("button", name="1").click()
    assert page.locator(".sample:visible").count() == 16
    first, second = page.locator(".sample:visible").all()[:2]
    shown = " ".join(first.inner_text().split())
    assert shown == "reward 0 advantage -0.5773 trained · 3 tokens · cut off 679"
    assert first.bounding_box()["y"] == second.bounding_box()["y"]


def test_overlaid_runs_show_their_values_and_differences(visit, tmp_path):
    runs = [
        made_up.run(tmp_path / name / "run", [{"reward/pass@1": v} for v in values], run=changes)
        for name, values, changes in [("a", (0, 0.25, 0.5, 1), {}), ("b", (0.125,), {"seed": 7})]
    ]
    page = visit(report(*runs))
    page.locator(".plot").hover()
    assert page.locator("#tip").inner_text().splitlines() == [
        *("a/run: reward/pass@1", "25%", "step 2"),
        *("b/run: reward/pass@1", "12.5%", "step 1"),
    ]
    lines = page.locator(".plot polyline")
    assert len(set(lines.evaluate_all("all => all.map(e => getComputedStyle(e).stroke)"))) == 2
    assert page.locator(".differences td").all_inner_texts() == ["run.seed", "0", "7"]


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(visit, tmp_path):
    page = visit(report(made_up.stored_run(tmp_path / "run")))
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
