"""Browser tests of the 3-D scene."""

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.ui import Select, WebDriverWait

from browser import browser, capture_screenshot, open_widget  # noqa: F401
from definitions import load_definitions

pytestmark = pytest.mark.slow

CAMERA_EYE_SCRIPT = "return arguments[0]._fullLayout.scene._scene.getCamera().eye"


@pytest.fixture(scope="module")
def scene():
    chapter = load_definitions("surfaces", voxels=12, resolution=20)
    axes = {"method": ["pca"], "dataset": ["blobs", "iris"], "classifier": ["logistic"]}
    return chapter.cubes.build_scene_widget(chapter.grid(chapter.build_scene, **axes))


def wait_for_change(plot, before):
    WebDriverWait(plot.parent, 20).until(
        lambda _: np.abs(capture_screenshot(plot) - before).mean() > 1
    )
    return capture_screenshot(plot)


def test_scene_rotates_by_mouse_and_keyboard_and_resets(open_widget, scene):  # noqa: F811
    root = open_widget(scene)
    page, plot = root.parent, root.find_element("css selector", "[role=application]")
    initial, default_eye = capture_screenshot(plot), page.execute_script(CAMERA_EYE_SCRIPT, plot)
    assert initial.std() > 10
    drag = ActionChains(page).click_and_hold(plot).move_by_offset(40, 5).pause(0.2)
    drag.move_by_offset(80, 20).release().perform()
    wait_for_change(plot, initial)
    for key in (Keys.ARROW_LEFT, Keys.ARROW_DOWN, "+"):
        root.find_element("tag name", "button").click()
        WebDriverWait(page, 20).until(lambda _: is_camera_at(page, plot, default_eye))
        plot.send_keys(key)
        WebDriverWait(page, 20).until(lambda _: not is_camera_at(page, plot, default_eye))


def is_camera_at(page, plot, eye):
    return page.execute_script(CAMERA_EYE_SCRIPT, plot) == pytest.approx(eye, abs=0.01)


def test_menu_preserves_touch_rotation_and_wheel_scrolls_page(open_widget, scene):  # noqa: F811
    root = open_widget(scene)
    page, plot = root.parent, root.find_element("css selector", "[role=application]")
    initial, box = capture_screenshot(plot), plot.rect
    for kind, shift in [("touchStart", 0), ("touchMove", 60), ("touchMove", 120), ("touchEnd", 0)]:
        touch_point = {"x": box["x"] + box["width"] / 2 + shift, "y": box["y"] + 200}
        touch = {"type": kind, "touchPoints": [] if kind == "touchEnd" else [touch_point]}
        page.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
    rotated, eye = wait_for_change(plot, initial), page.execute_script(CAMERA_EYE_SCRIPT, plot)
    Select(root.find_element("tag name", "select")).select_by_index(1)
    wait_for_change(plot, rotated)
    assert is_camera_at(page, plot, eye)

    page.execute_script("document.body.style.height = '3000px'")
    ActionChains(page).scroll_from_origin(ScrollOrigin.from_element(plot), 0, 200).perform()
    WebDriverWait(page, 20).until(lambda _: page.execute_script("return scrollY") > 100)
    assert is_camera_at(page, plot, eye)


def test_surface_has_one_class_color_per_triangle_and_unitless_axes(open_widget, scene):  # noqa: F811
    root = open_widget(scene)
    page, plot = root.parent, root.find_element("css selector", "[role=application]")
    assert page.execute_script("return arguments[0].layout.scene.xaxis.title.text", plot) == (
        "sepal width"
    )
    Select(root.find_element("tag name", "select")).select_by_index(1)
    surface, samples = page.execute_script("return [0, 3].map(i => arguments[0].data[i])", plot)
    assert len(surface["facecolor"]) == len(surface["i"])
    assert len(set(surface["facecolor"])) > 2
    assert set(surface["facecolor"]) <= set(samples["marker"]["color"])
