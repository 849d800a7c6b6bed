import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import tedsl
from examples.spatial_pack_conv import spatial_pack
from tedsl import ops, te
from tests.profiling.test_explain import attention
from tests.schedule.test_recurrences import edit_distance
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
    assert page.locator(".buffer").count() == page.locator(".swatch").count() == len(plan.buffers)
    assert texts(page, ".views td") == ["flat", "grown"]
    assert page.locator(".peak").count() == 1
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
    page.locator(".step.blamed").click()
    assert "`D` reads it outside" in page.locator("#error:visible").text_content()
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


def incremented(shape):
    A = te.placeholder(shape, name="A")
    B = te.compute(shape, lambda *i: A(*i) + 1, name="B")
    return te.create_schedule(B.op), A, B


def test_a_long_axis_is_drawn_with_its_real_last_tile(page, explore):
    s, A, B = incremented((3_000_000,))
    s[B].split(B.op.axis[0], factor=7)
    click_step(page, explore((s, [A, B])), "split")
    assert "2999997" in texts(page, ".order text")
    assert page.locator(".order .tail").count() == 428_572 * 7 - 3_000_000


def test_a_vector_that_wraps_a_row_outlines_just_its_lanes_in_dark_ink(page, explore):
    s, A, B = incremented((9, 13))
    s[B].vectorize(s[B].split(s[B].fuse(*B.op.axis), factor=8)[1])
    page.emulate_media(color_scheme="dark")
    trace = explore((s, [A, B]))
    page.locator(".step").nth(3).click()
    assert trace[3].name == "vectorize"
    widths = "all => all.map(each => each.width.baseVal.value)"
    cell = page.locator(".order .cell").evaluate_all(widths)[0] + 1
    lanes = [round((x + 4) / cell) for x in page.locator(".order .lanes").evaluate_all(widths)]
    assert lanes[:3] == [8, 5, 3] and sum(lanes) == 9 * 13
    stroke = page.locator(".order .lanes").first.evaluate("e => getComputedStyle(e).stroke")
    assert stroke == "rgb(16, 21, 28)"


def test_choices_outlive_a_step_and_a_reload(page, explore):
    explore(programs.register_tile(4, 8))
    page.keyboard.press("t")
    page.keyboard.press("ArrowDown")
    page.get_by_label("Across").focus()
    page.get_by_label("Across").select_option("k")
    assert page.evaluate("document.activeElement.ariaLabel") == "Across"
    page.get_by_label("Filter steps").fill("c")
    page.keyboard.press("ArrowDown")
    chosen = lambda: [
        *texts(page, "#call, .order .axis, #tabs [aria-selected=true]"),
        *(page.get_by_label(each, exact=True).input_value() for each in ("Stage", "Filter steps")),
        page.evaluate("getComputedStyle(document.body).backgroundColor"),
    ]
    before = chosen()
    assert before[0].startswith("s[C].tile") and {"k →", "C.local"} <= set(before)
    page.reload()
    assert chosen() == before


def test_keys_stay_among_the_steps_that_match_the_filter(page, explore):
    trace = explore(programs.blur())
    page.keyboard.press("/")
    page.keyboard.type("programs")
    assert page.locator(".step:visible").count() == 0
    page.get_by_label("Filter steps").fill("across")
    shown = []
    for key in ("Enter", "End", "ArrowDown", "Home"):
        page.keyboard.press(key)
        shown += texts(page, "#call")
    assert shown == [trace[at].call for at in (1, 2, 2, 1)]
    assert page.evaluate("document.activeElement.id") == "steps"
    page.keyboard.press("2")
    reached = set()
    for _ in range(16):
        page.keyboard.press("Tab")
        reached.add(
            page.evaluate("document.activeElement.classList[0] ?? document.activeElement.id")
        )
    assert {"node", "code", "theme", "filter", "steps"} <= reached


def test_a_narrow_window_folds_the_steps_away_and_cuts_nothing_off(page, explore):
    page.set_viewport_size({"width": 360, "height": 700})
    trace = explore(programs.matmul())
    assert not page.locator("nav").is_visible()
    page.get_by_role("button", name="Steps").click()
    click_step(page, trace, "tile")
    page.get_by_label("Next step").click()
    assert texts(page, "#call") == [trace[2].call]
    assert page.locator("#code").bounding_box()["width"] == 360
    edges = "all => all.map(each => each.getBoundingClientRect().right)"
    assert max(page.locator("button:visible, select:visible").evaluate_all(edges)) <= 360


def test_arrows_show_the_dependences_and_the_one_that_a_refused_call_broke(page, explore):
    a, b, d = edit_distance(11, 13)
    s = te.create_schedule(d.op)
    with pytest.raises(tedsl.ScheduleError):
        s[d].parallel(d.op.axis[0])
    s[d].reorder(s[d].skew(*d.op.axis), d.op.axis[0])
    s[d].vectorize(d.op.axis[0])
    trace = explore((s, [a, b, d]))
    assert "s[d].parallel(i) was refused" in texts(page, "#remarks")[0] and "refused" in str(trace)
    arrows = lambda kind="": page.locator(f".order .dependence{kind}").count()
    assert (arrows(), arrows(".broken")) == (3, 1)
    page.locator(".order .cell").first.hover(position={"x": 2, "y": 2})
    assert arrows() == 0
    page.locator(".step").nth(3).click()
    assert (arrows(), arrows(".broken")) == (3, 0)
    assert all(page.evaluate(TOUR))


def test_the_first_hot_loop_is_the_profile_s(page, explore):
    x, weights = te.placeholder((64, 64), name="x"), []
    layer = x
    for at, width in enumerate([64, 1024, 512, 32]):
        weights.append(w := te.placeholder((layer.shape[1], width), name=f"w{at}"))
        k = te.reduce_axis((0, layer.shape[1]))
        layer = te.compute((64, width), lambda i, j: te.sum(layer[i, k] * w[k, j], k), f"layer{at}")
    s, args = te.create_schedule(layer.op), [x, *weights, layer]
    explore((s, args), "llvm")
    page.keyboard.press("End")
    # The third layer has eight times the work of any other.
    profile = tedsl.build(s, args).profile(*(np.ones(x.shape, "float32") for x in args), repeat=3)
    assert texts(page, ".card b")[0] == max(profile, key=lambda pair: pair[1])[0] == "layer2"


def test_hot_loops_in_one_nest_are_named_for_their_stages_and_the_address_holds_one(page, explore):
    with tedsl.Target(HASWELL):
        explore(attention())
    page.keyboard.press("End")
    names = texts(page, ".card b")
    assert names[0] == "scores" and {"mixed", "powers"} <= set(names)
    page.locator(".card").nth(4).click()
    page.reload()
    pressed = page.locator(".card").evaluate_all("all => all.map(each => each.ariaPressed)")
    assert pressed.index("true") == 4
    page.keyboard.press("5")
    assert texts(page, ".share b")[0] == "1 scores" and page.locator(".roofline .dot").count() > 3


def test_the_address_holds_the_stage_while_stepping(page, explore):
    trace = explore(programs.blur())
    for _ in trace[:-2]:
        page.keyboard.press("j")
        page.keyboard.press("1")
        before = page.get_by_label("Stage", exact=True).input_value()
        page.reload()
        assert page.get_by_label("Stage", exact=True).input_value() == before


def test_the_staircase_has_a_bar_for_each_call(page, tmp_path):
    trace = tedsl.visualize_ir(*programs.matmul()).measure()
    trace.save(tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())
    assert page.locator(".stair").count() == sum(x.kind in ("declare", "schedule") for x in trace)
    assert page.locator(".staircase .bound").count() == 1
    page.locator(".stair").nth(2).click()
    assert texts(page, "#call") == [trace[2].call]


def drawn_times(page):
    cells = "all => all.map(each => [each.dataset.at, +each.dataset.time])"
    found = page.locator(".order .cell:not(.tail)").evaluate_all(cells)
    return {tuple(map(int, at.split(","))): time for at, time in found}


def wavefront(size, tile, lanes=False):
    a, b, d = edit_distance(size, size)
    s, (i, j) = te.create_schedule(d.op), d.op.axis
    if tile:
        i, j, *_ = s[d].tile(i, j, tile, tile)
    s[d].reorder(s[d].skew(i, j), i)
    (s[d].vectorize if lanes else s[d].parallel)(i)
    return s, [a, b, d]


@pytest.mark.parametrize(
    "shape", [(9, 0), (9, 0, True), (99, 32), (20, 4), (te.size_var("n"), 128)], ids=str
)
def test_order_never_draws_a_cell_at_or_before_one_that_it_reads(page, explore, shape):
    trace = explore(wavefront(*shape))
    for at in (at for at, step in enumerate(trace[:-2]) if step.changed):
        page.locator(".step").nth(at).click()
        page.keyboard.press("1")
        times = drawn_times(page)
        assert len(times) >= 100
        for (i, j), time in times.items():
            reads = [(i - 1, j), (i, j - 1), (i - 1, j - 1)] if i and j else []
            assert all(times.get(each, 0) < time for each in reads)
    if not shape[1]:
        assert times == {(i, j): i + j + 1 for i in range(10) for j in range(10)}
    else:
        tile = shape[1]
        # The tiles of one wavefront start together.
        assert times[0, tile] == times[tile, 0] < times[tile, tile]


def test_large_tiles_show_their_edges_and_their_whole_tail(page, explore):
    s, A, B = incremented((100, 100))
    s[B].tile(*B.op.axis, 32, 32)
    click_step(page, explore((s, [A, B])), "tile")
    assert {"32", "64", "96", "127"} <= set(texts(page, ".order text"))
    assert "28 of i0" in texts(page, ".legend")[0]


def test_free_sizes_can_be_set(page, tmp_path):
    s, A, B = incremented((te.size_var("n"), 5))
    tedsl.visualize_ir(s, [A, B], sizes={"n": 7}).save(tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())
    assert len(drawn_times(page)) == 35


def test_deep_statements_stay_readable_at_any_width(page, explore):
    x, w = te.placeholder((1, 8, 8, 64), "uint32"), te.placeholder((3, 3, 64, 16), "uint32")
    y = ops.bitserial_conv2d(x, w, 1, 1, 2, 2)
    trace = explore((ops.schedule(y, HASWELL), [x, w, y]))
    room = """all => Math.min(...all.map(
        (each) => each.clientWidth - parseFloat(getComputedStyle(each).paddingLeft)))"""
    for width in (1024, 800, 400):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(f"{page.url.partition('#')[0]}#{trace.index(trace['generate_loops'])}")
        page.wait_for_timeout(50)
        assert page.locator(".row").evaluate_all(room) > 25 * 7


def test_long_names_are_told_apart(page, explore):
    names = [f"/encoder/{a}/attention/self/a_long_projection/{b}" for a in "01" for b in "qk"]
    first = last = te.placeholder((8, 8))
    chain = [last := te.compute((8, 8), lambda i, j: last[j, i] + 1, name) for name in names]
    s = te.create_schedule(last.op)
    for each in chain:
        s[each].split(each.op.axis[0], 4)
    explore((s, [first, last]))
    for selector in (".stage", "[aria-label=Stage] option"):
        assert len(set(texts(page, selector))) == 4 and max(map(len, texts(page, selector))) <= 30


def test_a_refused_call_shows_its_line_and_its_reason(page, explore):
    s, args = programs.row_sums()
    [stage] = [each for each in s.stages if each.op.reduce_axis][:1]
    with pytest.raises(tedsl.ScheduleError) as caught:
        stage.parallel(next(each for each in stage.leaf_iter_vars if each.is_reduce))
    line = f"test_explorer.py:{caught.traceback[0].lineno + 1}"
    trace = explore((s, args))
    page.locator(".step").nth(sum(each.kind == "schedule" for each in trace)).click()
    [shown] = texts(page, "#remarks")
    assert ".parallel(" in shown and line in shown and "rfactor" in shown and "`" not in shown
    assert line in str(trace)


def test_the_filter_matches_reasons_and_exact_lines_or_says_that_nothing_does(page, explore):
    with tedsl.Target(HASWELL):
        trace = explore(attention())
    visible = lambda: page.locator(".step:visible").count()
    page.get_by_label("Filter steps").fill("registers")
    assert visible() == sum("registers" in (each.reason or "") for each in trace) > 0
    line = trace[1].location.rpartition(":")[2]
    page.get_by_label("Filter steps").fill(f":{line}")
    assert visible() > 0 and not page.locator("#unmatched").is_visible()
    page.get_by_label("Filter steps").fill(f":{line[:-1]}")
    assert visible() == 0 and page.locator("#unmatched").is_visible()


def test_arrows_scroll_a_wide_table_and_escape_closes_the_list(page, explore):
    page.set_viewport_size({"width": 360, "height": 700})
    explore(programs.matmul())
    page.keyboard.press("End")
    page.locator(".scrolls").focus()
    page.keyboard.press("ArrowLeft")
    assert texts(page, "#call") == ["assembly"]
    page.get_by_role("button", name="Steps").click()
    page.keyboard.press("Escape")
    assert not page.locator("nav").is_visible()
