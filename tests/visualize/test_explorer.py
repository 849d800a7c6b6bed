import shutil

import pytest
from playwright.sync_api import sync_playwright

import tedsl
from examples.spatial_pack_conv import spatial_pack
from tedsl import te
from tests.support import ARMV7
from tests.visualize import programs
from tests.visualize.programs import HASWELL

pytestmark = pytest.mark.needs("chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Fails the test on any error in the console, and on any request for another file."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, color_scheme="light")
    problems, requests = [], set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.add(request.url))
    yield page
    page.close()
    assert problems == []
    assert all(url.endswith("/trace.html") for url in requests)


@pytest.fixture
def explore(page, tmp_path):
    def explore(program, target=HASWELL):
        trace = tedsl.visualize_ir(*program, target=target)
        trace.save(tmp_path / "trace.html")
        page.goto((tmp_path / "trace.html").as_uri())
        return trace

    return explore


def click_step(page, trace, name):
    page.locator(".step").nth(trace.index(trace[name])).click()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


# Through every step and picture, giving the rows that the step leaves in the program.
TOUR = """() => [...document.querySelectorAll(".step")].map((step) => {
    step.click();
    const tabs = step.matches(".unchanged") ? [] : document.querySelectorAll("#tabs button");
    for (const tab of tabs) tab.click();
    return [...document.querySelectorAll(".row:not(.removed)")].map((row) => row.textContent);
})"""


def test_every_step_of_spatial_pack_shows_its_program(page, explore, tmp_path):
    trace = explore(spatial_pack(2, 2, 8))
    assert (tmp_path / "trace.html").stat().st_size < 3_000_000
    page.keyboard.press("w")
    for step, rows in zip(trace[:-2], page.evaluate(TOUR)[:-2], strict=True):
        lines = [line.strip() for line in step.text.splitlines()]
        assert [row for row in rows if not row.endswith(" moves here")] == lines
    dimmed = page.locator(".step").evaluate_all("all => all.map(e => e.matches('.unchanged'))")
    assert dimmed == [not step.changed for step in trace]


@pytest.mark.slow
@pytest.mark.parametrize("program", [programs.blur, programs.row_sums, programs.layers])
def test_every_step_and_picture_opens(page, explore, program):
    explore(program())
    assert all(page.evaluate(TOUR))


def test_keys_move_through_the_steps(page, explore):
    trace = explore(programs.matmul())
    for _ in range(4):
        page.keyboard.press("ArrowDown")
    assert texts(page, "#call, #location") == [trace[4].call, trace[4].location]
    assert texts(page, ".row mark") == ["range", "parallel"]
    page.keyboard.press("ArrowRight")
    assert texts(page, "#call") == [next(step.name for step in trace[5:] if step.changed)]
    page.keyboard.press("/")
    page.keyboard.type("j.inner")
    assert page.locator(".step:visible").count() == 2
    page.keyboard.press("ArrowUp")
    assert texts(page, "#call") == ["s[C].vectorize(j.inner)"]
    page.reload()
    assert texts(page, "#call") == ["s[C].vectorize(j.inner)"]


def test_the_order_picture_has_tiles_tails_lanes_and_chunks(page, explore):
    trace = explore(programs.matmul())
    click_step(page, trace, "parallel")
    count = lambda selector: page.locator(f".order {selector}").count()
    assert count(".cell:not(.tail)") == 21 * 29
    assert count(".tail") == 24 * 32 - 21 * 29
    assert count(".lanes") == 21 * 4
    assert count(".start") == 6
    # After five vectors, each chunk of four rows is one row into its second tile.
    page.get_by_label("Time").fill("4")
    assert count(".cell:not(.tail, .later)") == 5 * 5 * 8 + 29
    page.get_by_label("Across").select_option("k")
    assert "k →" in texts(page, ".order .axis")


def test_the_graph_and_the_plan_show_every_stage_and_buffer(page, explore):
    trace = explore(programs.layers())
    click_step(page, trace, "plan_memory")
    plan = tedsl.lower(*programs.layers(), target=HASWELL).memory
    assert sorted(texts(page, ".buffer title"))[0].startswith("grown: 96 bytes at offset 0")
    assert page.locator(".buffer").count() == len(plan.buffers)
    page.get_by_role("tab", name="Stages").click()
    roles = dict(zip(texts(page, ".node .label"), texts(page, ".node .role"), strict=True))
    assert roles == {
        "x": "input", "scale": "constant", "doubled": "at build", "grown": "at the root",
        "flat": "view", "scaled": "at the root", "total": "at the root",
    }  # fmt: skip
    assert page.locator(".edge").count() == 6


def test_the_assembly_opens_at_its_hottest_loop(page, explore):
    hottest = explore(programs.register_tile(4, 16), ARMV7).inner_loops()[0]
    page.keyboard.press("End")
    assert f"{hottest.counts['vmla']} vmla" in texts(page, ".card[aria-pressed=true] .count")
    assert hottest.spills > 0
    summary = page.locator(".summary", has_text=f"{hottest.spills} spills")
    assert 0 < summary.bounding_box()["y"] < 900
    assert page.locator(".row.spill").count() >= hottest.spills


def test_a_refused_schedule_opens_at_its_error(page, explore):
    trace = explore(programs.refused())
    assert texts(page, "#error") == [f"ScheduleError: {trace.error}"]
    assert texts(page, ".step.blamed") == ["compute_ats[C], i"]
    assert all(page.evaluate(TOUR))


def test_users_names_stay_text(page, explore):
    name = "</script><img src=x onerror=console.log(1)><!--$data ${x}"
    A = te.placeholder((8, 8), name=f"A{name}")
    k = te.reduce_axis((0, 8), name=f"k{name}")
    B = te.compute((8,), lambda i: te.sum(A[i, k], axis=k), name="__proto__")
    C = te.compute((8,), lambda i: B[7 - i] + B[i], name=name)
    s = te.create_schedule(C.op)
    s[B].split(k, factor=3)
    explore((s, [A, C]))
    assert all(name in "".join(rows) for rows in page.evaluate(TOUR)[:2])
    assert page.locator("img").count() == 0
    assert texts(page, "#title") == [name]


def test_the_page_follows_the_theme_and_can_be_switched(page, explore):
    explore(programs.row_sums())
    paper = lambda: page.evaluate("getComputedStyle(document.body).backgroundColor")
    light = paper()
    page.emulate_media(color_scheme="dark")
    assert paper() != light
    page.keyboard.press("t")
    assert paper() == light


def test_a_notebook_gets_the_page_in_a_frame(page):
    page.set_content(tedsl.visualize_ir(*programs.matmul(), target=HASWELL)._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator(".step").nth(1).click()
    assert frame.locator("#call").text_content() == "s[C].tile(i, j, 4, 8)"


def test_a_page_grows_in_proportion_to_the_stages():
    def size(stages):
        first = last = te.placeholder((8, 8), name="A")
        chain = [
            last := te.compute((8, 8), lambda i, j: last[j, i] + 1, name=f"s{at}")
            for at in range(stages)
        ]
        s = te.create_schedule(last.op)
        for each in chain:
            s[each].split(each.op.axis[0], factor=4)
        return len(tedsl.visualize_ir(s, [first, last], HASWELL).html())

    small, middle, large = map(size, (1, 11, 41))
    assert (large - small) / (middle - small) < 4.5
