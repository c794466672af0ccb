"""Browser tests of the search page and the reports."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from hexsym.display import Axes, Series
from hexsym.display.drawing import TEXT_COLOUR
from hexsym.display.reports.report import Report
from hexsym.images.samples import photo
from hexsym.retrieval import find_duplicates
from hexsym.retrieval.index.content import compute_digest
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.index.view import open_view
from hexsym_index import Store

api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = api.expect

DISPATCH_FILE_SCRIPT = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, { dataTransfer: data, bubbles: true })
        : new ClipboardEvent(kind, { clipboardData: data, bubbles: true }));
}"""


@pytest.fixture
def server(serve, album):
    return serve(album.index)


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    wait_for_view(tab, "Browse by group")
    assert tab.locator(".card").count() == 3
    return tab


@pytest.fixture
def mutable_collection(tab, serve, tmp_path):
    """Serve a modifiable index of four images. Return the image directory, index path and URL."""
    (tmp_path / "photos").mkdir()
    for name, theme in zip("abcd", ("beach", "beach", "city", "city"), strict=True):
        Image.fromarray(photo(theme, ord(name))).save(tmp_path / f"photos/{name}.jpg")
    update_index(tmp_path / "photos", tmp_path / "index")
    return tmp_path / "photos", tmp_path / "index", serve(tmp_path / "index").url


def get_image_key(path):
    return compute_digest(path)[:16]


def get_card_keys(page):
    return page.locator(".card").evaluate_all("cards => cards.map(card => card.dataset.key)")


def give_feedback(page, image_key, button_name):
    page.locator(f".card[data-key='{image_key}']").first.get_by_role(
        "button", name=button_name
    ).click()


def wait_for_view(page, title):
    """Wait for a view to be shown. This polls much more often than ``expect``."""
    heading = page.locator("main:has(#sheet[aria-busy=false]) #title")
    heading.get_by_text(title, exact=True).wait_for()


def expect_response(page, url_part):
    return page.expect_response(lambda response: url_part in response.url and response.ok)


def test_browse_search_and_back_escape_file_names(page, album):
    page.get_by_role("link", name=album.special_name).click()
    wait_for_view(page, album.special_name)
    selected_name = page.locator(".name").first.text_content()
    assert selected_name.startswith(f"{album.special_name}/{album.special_name}")
    page.locator(".card a").first.click()
    wait_for_view(page, "Similar images")
    expect(page.locator(".name").first).to_have_text(selected_name)
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 320)
    assert page.locator("img[src=x]").count() == 0
    page.go_back()
    wait_for_view(page, album.special_name)


def test_upload_by_picker_drop_or_paste_outlines_source(page, album):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose an image").click()
    chooser.value.set_files(album.crop)
    wait_for_view(page, "Similar images")
    page.get_by_text("Locate source").click()
    wait_for_view(page, "Found in 1 image")
    for kind in ("drop", "paste"):
        page.evaluate(DISPATCH_FILE_SCRIPT, [kind, list(album.crop.read_bytes())])
        expect(page.locator("#query-name")).to_have_text(f"{kind}.png · 180 × 130")
        wait_for_view(page, "Found in 1 image")
    expect(page.locator(".name")).to_have_text(str(album.source))
    frame = page.locator(".card .frame").bounding_box()
    outline_rect = page.locator(".card .line").evaluate(
        "line => line.getBoundingClientRect().toJSON()"
    )
    scale = frame["width"] / 384
    top = frame["y"] + (frame["height"] - 256 * scale) / 2
    actual_box = (
        outline_rect["x"] - frame["x"],
        outline_rect["y"] - top,
        outline_rect["width"],
        outline_rect["height"],
    )
    assert [length / scale for length in actual_box] == pytest.approx(album.box, abs=4)


def test_print_layout_keeps_width_colours_and_full_names(tab, server, album):
    tab.goto(f"{server.url}#image={get_image_key(album.source)}")
    wait_for_view(tab, "Similar images")
    names = tab.locator(".name")
    assert names.evaluate_all("all => all.every(name => name.scrollWidth <= name.clientWidth)")
    tab.emulate_media(media="print")
    assert tab.locator("main").bounding_box()["x"] == 0
    expect(tab.locator(".card").first).to_have_css("print-color-adjust", "exact")


def test_dragged_box_uses_image_coordinates_on_narrow_viewport(page, server, album):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{server.url}#image={get_image_key(album.source)}")
    wait_for_view(page, "Similar images")
    stage = page.locator("#stage").bounding_box()
    page.mouse.move(stage["x"] + stage["width"] * 3 / 4, stage["y"] + stage["height"] / 2)
    page.mouse.down()
    page.mouse.move(stage["x"] + stage["width"] / 4, stage["y"] + stage["height"] + 50)
    with expect_response(page, "box=96%2C128%2C192%2C128"):
        page.mouse.up()
    expect(page.locator(".card .line").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("button", name="Whole image").click()
    expect(page.locator(".line")).to_have_count(0)


def test_keyboard_navigation(page):
    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    press_keys("Tab", "Tab", "Tab", "Tab", "Tab", "ArrowRight", "Enter")
    wait_for_view(page, "beach")
    press_keys("Tab", "Enter")
    wait_for_view(page, "Similar images")
    ids = get_card_keys(page)
    press_keys("Tab", "Tab", "Tab", "ArrowRight", "n", "ArrowRight", "y")
    expect(page.locator("#marks-text")).to_have_text("1 right, 1 wrong")
    with expect_response(page, f"like={ids[2]}&unlike={ids[1]}"):
        press_keys("s")
    expect(page.locator(f".card[data-key='{ids[1]}']")).to_have_count(0)
    wait_for_view(page, "Similar images")
    press_keys("ArrowRight")
    expect(page.locator(".card a").nth(1)).to_be_focused()
    page.focus("#colour")
    with expect_response(page, "colour=1&"):
        press_keys("End")
    with expect_response(page, "box=116%2C64%2C192%2C141"):
        press_keys("Shift+Tab", "Shift+Tab", "ArrowRight", "ArrowRight", "Shift+ArrowDown")
    press_keys("Escape")
    expect(page.locator("#box-row")).to_be_hidden()
    press_keys("Tab", "ArrowRight")
    wait_for_view(page, "Found in 1 image")


def test_empty_and_error_states_show_messages(page, server, serve, album, tmp_path):
    alert = page.get_by_role("alert")
    page.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"notes"})
    expect(alert).to_contain_text("not an image")
    page.goto(server.url + "#upload=1")
    expect(alert).to_contain_text("Choose the image again")
    page.goto(server.url + "#image=0")
    expect(alert).to_contain_text("names no image")
    page.route("**/api/**", lambda route: route.abort())
    page.get_by_role("link", name="All groups").click()
    expect(alert).to_contain_text("does not answer")
    page.unroute("**/api/**")
    page.get_by_role("button", name="Try again").click()
    wait_for_view(page, "Browse by group")
    page.goto(f"{server.url}#image={get_image_key(album.source)}&mode=locate&box=0,0,8,8")
    wait_for_view(page, "Nothing to hold on to")
    expect(page.get_by_role("status")).to_contain_text("too small")
    Store(tmp_path, create=True).close()
    page.goto(serve(tmp_path).url)
    wait_for_view(page, "This index holds no images yet")


def test_back_and_reload_restore_feedback_slider_upload_and_scroll(page, album):
    page.set_viewport_size({"width": 900, "height": 400})
    page.set_input_files("#file", album.crop)
    wait_for_view(page, "Similar images")
    page.locator("#colour").fill("0.8")
    wait_for_view(page, "Similar images")
    negative = get_card_keys(page)[3]
    give_feedback(page, negative, "Wrong")
    page.get_by_role("button", name="Search again").click()
    wait_for_view(page, "Similar images")
    refined = get_card_keys(page)
    assert negative not in refined
    give_feedback(page, refined[-2], "Right")
    last = page.locator(".card a").last
    last.scroll_into_view_if_needed()
    last.focus()
    scroll = page.evaluate("scrollY")
    assert scroll > 400
    page.keyboard.press("Enter")
    expect(page.locator("#query-name")).not_to_contain_text("crop.png")
    for step in (page.go_back, page.reload):
        step()
        expect(page.locator("#query-name")).to_contain_text("crop.png")
        wait_for_view(page, "Similar images")
        assert (get_card_keys(page), page.evaluate("scrollY")) == (refined, scroll)
        expect(page.locator("#marks-text")).to_have_text("1 right, 1 wrong")
        expect(page.locator("#colour")).to_have_value("0.8")
        expect(last).to_be_focused()


def test_back_restores_expanded_results(tab, serve, tmp_path):
    city = photo("city", 0)
    images = {f"/{n}": city[n : n + 40, n : n + 40] for n in range(50)}
    update_index(images, tmp_path)
    tab.set_viewport_size({"width": 300, "height": 300})  # Few thumbnails are then fetched.
    tab.goto(f"{serve(tmp_path).url}#image={get_image_key(images['/0'])}")
    tab.get_by_role("button", name="Show more").click()
    tab.locator(".card a").nth(49).click()
    expect(tab.locator(".card")).to_have_count(48)
    tab.go_back()
    expect(tab.locator(".card")).to_have_count(50)


def test_feedback_can_be_removed_and_survives_index_rebuild(tab, mutable_collection):
    photos, index, url = mutable_collection
    a, b, c, d = (get_image_key(photos / f"{name}.jpg") for name in "abcd")
    tab.goto(f"{url}#image={b}&unlike={a},{b},{c},{d}")
    expect(tab.get_by_role("status")).to_contain_text("Every image is marked wrong")
    tab.locator(f"#marked [data-key='{d}']").click()
    expect(tab.locator(".name")).to_have_text(["photos/d.jpg"])
    (photos / "a.jpg").unlink()
    update_index(photos, index.with_name("new"))
    index.rename(index.with_name("old"))
    index.with_name("new").rename(index)
    expect(tab.locator("#collection")).to_have_text("3 images in index")
    expect(tab.get_by_role("status")).to_contain_text("2 marks. 1 marked image no longer in")
    expect(tab.locator("#query-name")).to_contain_text("b.jpg")
    assert get_card_keys(tab) == [d]
    tab.get_by_role("button", name="Clear").click()
    expect(tab.locator(".card")).to_have_count(3)


def test_oldest_feedback_is_dropped_at_server_limit(tab, server, album):
    tab.route(
        re.compile("api/index"),
        lambda route: route.fulfill(json=route.fetch().json() | {"mark_limit": 2}),
    )
    tab.goto(f"{server.url}#image={get_image_key(album.source)}")
    wait_for_view(tab, "Similar images")
    negative = get_card_keys(tab)[2:5]
    for image in negative:
        give_feedback(tab, image, "Wrong")
    tab.keyboard.press("s")
    expect(tab).to_have_url(re.compile(f"unlike={negative[1]},{negative[2]}$"))


def test_search_result_links_to_its_group(tab, mutable_collection):
    photos, _, url = mutable_collection
    tab.goto(f"{url}#image={get_image_key(photos / 'c.jpg')}")
    tab.get_by_role("link", name="See its group").click()
    expect(tab.locator("#title")).to_contain_text("Pictures like")
    assert get_image_key(photos / "c.jpg") in get_card_keys(tab)
    assert "#with=" in tab.url


def test_new_query_clears_previous_result(page, server, album):
    page.goto(f"{server.url}#image={get_image_key(album.source)}&mode=locate&box=0,0,8,8")
    wait_for_view(page, "Nothing to hold on to")
    with server.uploading:  # Block the next upload.
        page.set_input_files("#file", album.crop)
        expect(page.locator("#title")).to_have_text("Searching…")
        expect(page.get_by_role("status")).to_be_empty()
        expect(page.locator("#query")).to_be_hidden()
    wait_for_view(page, "Found in 1 image")


def test_touch_scrolls_unless_box_drawing_is_enabled(browser, server, album):
    page = browser.new_page(viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True)
    page.goto(f"{server.url}#image={get_image_key(album.source)}")
    wait_for_view(page, "Similar images")
    session = page.context.new_cdp_session(page)

    def swipe_up():
        for step, kind in enumerate(["Start", "Move", "Move", "Move", "End"]):
            points = [{"x": 200 - 10 * step, "y": 250 - 25 * step}] * (kind != "End")
            session.send(
                "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points}
            )

    page.get_by_role("button", name="Draw a box").tap()
    swipe_up()
    page.wait_for_url("**box=*")
    url_with_box = page.url
    assert page.evaluate("scrollY") == 0
    swipe_up()
    expect(page.locator("html")).not_to_have_js_property("scrollTop", 0)
    assert page.url == url_with_box
    page.close()


def test_duplicates_view_updates_when_file_changes(tab, mutable_collection):
    photos, index, url = mutable_collection
    shutil.copy(photos / "a.jpg", photos / "a copy.jpg")
    update_index(photos, index)
    tab.goto(url)
    tab.get_by_role("link", name="Duplicates").click()
    expect(tab.locator(".badge")).to_have_text(["best", "identical"])
    expect(tab.locator(".card strong")).to_have_text(["Original", "Redundant"])
    shutil.copy(photos / "c.jpg", tab.locator(".card a").first.get_attribute("title"))
    tab.reload()
    expect(tab.locator(".badge").first).to_have_text("changed since indexing")
    expect(tab.locator(".card strong").last).to_have_text("Keep")
    (photos / "a copy.jpg").unlink()
    tab.evaluate("dispatchEvent(new Event('focus'))")
    expect(tab.locator("#title")).to_have_text("No duplicates found")


def test_duplicates_view_records_and_undoes_decisions(tab, mutable_collection):
    photos, index, url = mutable_collection
    shutil.copy(photos / "a.jpg", photos / "a copy.jpg")
    Image.open(photos / "a.jpg").reduce(2).save(photos / "half.jpg")
    update_index(photos, index)
    tab.goto(url + "#duplicates")
    statuses = tab.locator(".card strong")
    expect(statuses).to_have_text(["Original", "Redundant", "Derived"])
    expect(tab.locator(".command code").last).to_contain_text(f"--index {index} --move")
    tab.get_by_role("button", name="Not a duplicate").last.click()
    expect(statuses).to_have_text(["Original", "Redundant"])
    tab.get_by_role("button", name="These are not duplicates").click()
    expect(statuses).to_have_count(0)
    assert find_duplicates(index, read_only=True) == []
    tab.get_by_role("button", name="Undo").click()
    expect(statuses).to_have_text(["Original", "Redundant"])


def test_clicking_an_identical_copy_names_that_file(tab, server, album):
    tab.goto(f"{server.url}#image={get_image_key(album.source)}")
    tab.get_by_role("link", name="city/twin.jpg").click()
    expect(tab.locator("#query-name")).to_contain_text("city/twin.jpg")
    expect(tab.locator(".name").first).to_have_text("city/twin.jpg")


def test_search_again_shows_results_on_a_phone(tab, server, album):
    tab.set_viewport_size({"width": 360, "height": 640})
    tab.goto(f"{server.url}#image={get_image_key(album.source)}")
    give_feedback(tab, get_image_key(album.photos / "beach/beach0.jpg"), "Right")
    tab.get_by_role("button", name="Search again").click()
    expect(tab.locator("#status")).to_contain_text("Refined by 1 mark")
    expect(tab.locator(".card .frame").first).to_be_in_viewport(ratio=1)


def test_failed_show_more_keeps_the_list(tab, serve, tmp_path):
    rng = np.random.default_rng(0)
    update_index({f"/{n}": rng.integers(256, size=(9, 9), dtype="u1") for n in range(50)}, tmp_path)
    with open_view(tmp_path) as view:
        tab.goto(f"{serve(tmp_path).url}#image={view.image(0).digest[:16]}")
    expect(tab.locator(".card")).to_have_count(48)
    tab.route("**/api/search?*", lambda route: route.abort(), times=1)
    tab.get_by_role("button", name="Show more").click()
    expect(tab.locator("#more-error")).to_be_in_viewport()
    assert (tab.locator(".card").count(), "pages=2" in tab.url) == (48, False)
    expect(tab.locator("#query")).to_be_visible()
    tab.unroute_all()
    tab.get_by_role("button", name="Show more").click()
    expect(tab.locator(".card")).to_have_count(50)
    expect(tab.locator("#more-error")).to_be_hidden()


def test_error_message_keeps_the_case_of_a_file_name(page):
    page.route("**/api/preview*", lambda route: route.fulfill(status=422, json={"error": "a.png"}))
    page.evaluate(DISPATCH_FILE_SCRIPT, ["drop", [0]])
    expect(page.locator("#error-text")).to_have_text("a.png")
    transform = "node => getComputedStyle(node, '::first-letter').textTransform"
    assert page.locator("#error").evaluate(transform) == "none"


def test_filters_restrict_results_and_carry_over_to_the_next_query(tab, server, album):
    tab.goto(f"{server.url}#image={get_image_key(album.source)}")
    tab.locator("#filters summary").click()
    tab.get_by_label("Directory").fill("beach")
    tab.keyboard.press("Enter")
    expect(tab.locator(".name")).to_have_text([re.compile("^beach/")] * 4)
    tab.locator(".card a").last.click()
    expect(tab.locator("#query-name")).to_contain_text("beach/")
    expect(tab.locator(".name")).to_have_text([re.compile("^beach/")] * 4)
    tab.get_by_label("Taken since").fill("May")
    tab.keyboard.press("Enter")
    expect(tab.locator("#error")).to_contain_text("since must be YYYY")
    tab.get_by_role("button", name="Remove filters").click()
    expect(tab.locator(".card")).to_have_count(13)


def test_search_box_names_the_command_that_enables_it(page):
    page.get_by_role("searchbox").fill("a beach")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("hexsym index --backbone clip")


def test_plots_and_matrices_fit_mobile_dark_and_print_layouts(tab, tmp_path):
    report, labels = Report(tmp_path / "r.html", "Wide"), [f"织物 {n} " * 9 for n in range(40)]
    report.add_plot([Series(labels[0], [0, 1, 4], [0, 30, 40], TEXT_COLOUR)], Axes(x_label="x"))
    report.add_confusion_matrix(labels, np.full((40, 40), 1) + 999 * np.eye(40, dtype=int))
    report.write()
    tab.set_viewport_size({"width": 340, "height": 700})
    tab.goto((tmp_path / "r.html").as_uri())
    assert tab.evaluate("document.documentElement.scrollWidth") <= 340
    plot = tab.locator(".chart picture img")
    assert plot.bounding_box()["width"] == plot.evaluate("image => image.naturalWidth")
    expect(tab.locator(".chart li")).to_have_text(labels[0].strip())
    assert tab.locator(".matrix td.good").first.bounding_box()["x"] < 170

    def measure_plot_brightness():
        return np.median(Image.open(io.BytesIO(plot.screenshot())).convert("L"))

    tab.emulate_media(color_scheme="dark")
    assert measure_plot_brightness() < 40
    tab.set_viewport_size({"width": 700, "height": 700})  # A4 within its margins
    tab.emulate_media(media="print")
    assert measure_plot_brightness() == 255
    assert tab.locator(".matrix").bounding_box()["width"] <= 700
