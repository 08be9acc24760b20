"""A headless Chromium, driven through chromedriver's WebDriver protocol on loopback."""

import base64
import re
import shutil
import subprocess
from contextlib import contextmanager

import requests

ESCAPE = "\ue00c"
_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
_FLAGS = [
    "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars",
    "--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip


class Browser:
    def __init__(self, port):
        self._http = requests.Session()
        self._http.trust_env = False
        self._address = f"http://127.0.0.1:{port}/session"
        wanted = {"goog:chromeOptions": {"args": _FLAGS}, "goog:loggingPrefs": {"browser": "ALL"}}
        session = self.send("", {"capabilities": {"alwaysMatch": wanted}})
        self._address += f"/{session['sessionId']}"

    def send(self, path, body=None, method="POST"):
        reply = self._http.request(method, self._address + path, json=body, timeout=300)
        assert reply.ok, reply.text
        return reply.json()["value"]

    def open(self, path, width, height=900, scale=1):
        screen = {"width": width, "height": height, "deviceScaleFactor": scale}
        command = "Emulation.setDeviceMetricsOverride"
        self.send("/goog/cdp/execute", {"cmd": command, "params": screen | {"mobile": width < 700}})
        self.send("/url", {"url": "about:blank"})
        self.send("/url", {"url": path.as_uri()})

    def _find(self, selector):
        return self.send("/element", {"using": "css selector", "value": selector})[_ELEMENT]

    def click(self, selector):
        """As a user would: it fails if the element is hidden or covered."""
        self.send(f"/element/{self._find(selector)}/click", {})

    def text(self, selector):
        """Only what is displayed."""
        return self.send(f"/element/{self._find(selector)}/text", method="GET")

    def click_at(self, x, y):
        press = [{"type": f"pointer{way}", "button": 0} for way in ("Down", "Up")]
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *press])

    def press(self, key):
        self._act("key", [{"type": f"key{way}", "value": key} for way in ("Down", "Up")])

    def _act(self, kind, actions):
        self.send("/actions", {"actions": [{"type": kind, "id": kind, "actions": actions}]})

    def wait_for(self, condition):
        """Until the driver's limit for a script."""
        script = f"setInterval(() => ({condition}) && arguments[0](), 20)"
        self.send("/execute/async", {"script": script, "args": []})

    def back(self):
        self.send("/back", {})

    def evaluate(self, expression):
        return self.send("/execute/sync", {"script": f"return {expression}", "args": []})

    def complaints(self):
        return self.send("/se/log", {"type": "browser"})

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send("/screenshot", method="GET")))


@contextmanager
def open_browser():
    assert shutil.which("chromedriver"), "install chromium and chromium-driver"
    command = ["chromedriver", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            started = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            browser = Browser(next(found for found in started if found)[1])
            try:
                yield browser
            finally:
                browser.send("", method="DELETE")
        finally:
            driver.terminate()
