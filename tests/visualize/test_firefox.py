"""The explorer in Firefox, which is driven through its own Marionette protocol."""

import json
import socket
import subprocess
import time

import pytest

import tedsl
from tests.visualize import programs

pytestmark = [pytest.mark.slow, pytest.mark.needs("firefox-esr")]

# Through every step and picture. An error in a handler does not reach the caller, so it is kept.
TOUR = """
const errors = [];
window.addEventListener("error", (event) => errors.push(event.message));
const cells = [...document.querySelectorAll(".step")].map((step) => {
    step.click();
    for (const tab of [...document.querySelectorAll("#tabs button")].reverse()) tab.click();
    return document.querySelectorAll(".order .cell:not(.tail)").length;
});
return [errors, cells];
"""


@pytest.fixture
def firefox(tmp_path):
    """A function that sends a command to a new browser, and returns its result."""
    (tmp_path / "user.js").write_text('user_pref("marionette.port", 0);')
    command = ["firefox-esr", "--headless", "--marionette", "--profile", str(tmp_path)]
    browser = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    port = tmp_path / "MarionetteActivePort"
    try:
        while not (port.exists() and port.read_text()):
            assert browser.poll() is None
            time.sleep(0.1)
        with socket.create_connection(("127.0.0.1", int(port.read_text()))) as connection:
            stream = connection.makefile("rb")

            def receive():
                return json.loads(stream.read(int(b"".join(iter(lambda: stream.read(1), b":")))))

            def send(name, **parameters):
                message = json.dumps([0, 0, f"WebDriver:{name}", parameters]).encode()
                connection.sendall(b"%d:%s" % (len(message), message))
                _, _, error, result = receive()
                assert error is None, error
                return result.get("value")

            receive()
            send("NewSession")
            yield send
    finally:
        browser.terminate()
        browser.wait()


def test_every_step_and_picture_opens_from_a_file_and_in_a_notebook(firefox, tmp_path):
    trace = tedsl.visualize_ir(*programs.matmul(), target=programs.HASWELL)
    trace.save(tmp_path / "trace.html")
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{trace._repr_html_()}")
    for name in ("trace", "notebook"):
        firefox("Navigate", url=(tmp_path / f"{name}.html").as_uri())
        if name == "notebook":
            firefox("SwitchToFrame", id=0)
        errors, cells = firefox("ExecuteScript", script=TOUR, args=[])
        assert errors == []
        assert len(cells) == len(trace) and cells[1] == 21 * 29 and all(cells)
