"""User actions and assertions on a browser page."""

import re

API_KEY = "a-key-for-the-test"
WIDE, NARROW = ({"width": width, "height": 800} for width in (1280, 340))
_DROP_SCRIPT = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) {
        dataTransfer.items.add(new File([Uint8Array.from(bytes)], name));
        const event = new Event("drop", {bubbles: true, cancelable: true});
        const dropped = {types: ["Files"], files: [...dataTransfer.files].slice(-1)};
        document.querySelector("main").dispatchEvent(Object.assign(event, {dataTransfer: dropped}));
    }
}"""


class MonitoredPage:
    """A page that fails its test on an error in a script, a dialog, or an external request."""

    def __init__(self, browser, home_url, **options):
        self.page = browser.new_page(viewport=WIDE, **options)
        self.page.set_default_timeout(60_000)
        self.errors = []
        self.page.on("pageerror", lambda error: self._record_error(str(error)))
        self.page.on("dialog", self._accept_dialog)
        self.page.on("console", self._record_csp_violation)
        self.page.on(
            "request", lambda request: self._record_external_request(request.url, home_url)
        )

    def _accept_dialog(self, dialog):
        if dialog.type != "confirm":
            self.errors.append(dialog.message)
        dialog.accept()

    def _record_csp_violation(self, message):
        if re.search("Content.Security.Policy", message.text):
            self._record_error(message.text)

    def _record_error(self, text):
        # Firefox may ask for an icon on its own, before it has read that the page has none.
        if "/favicon.ico" not in text:
            self.errors.append(text)

    def _record_external_request(self, url, home_url):
        if not url.startswith((home_url, "data:")):
            self.errors.append(url)

    def __enter__(self):
        return self.page

    def __exit__(self, error, *_):
        self.page.close()
        assert error or not self.errors, self.errors


def drop_files(page, files):
    """Drop these files on the page, each straight after the one before."""
    contents = [
        (name, data.encode() if isinstance(data, str) else data) for name, data in files.items()
    ]
    page.evaluate(_DROP_SCRIPT, [(name, list(data)) for name, data in contents])


def fill_settings(page, **settings):
    for key, value in settings.items():
        field = page.locator(f"#set-{key}")
        for summary in (
            page.locator("details:not([open])", has=field).locator("> summary").all()[::-1]
        ):
            summary.evaluate("summary => summary.click()")
        is_select = field.evaluate("field => field.tagName") == "SELECT"
        (field.select_option if is_select else field.fill)(str(value))


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def wait_for_job_id(page):
    page.wait_for_url("**/jobs/*")
    return page.url.rpartition("/")[2]


def assert_no_horizontal_overflow(page):
    for size in (NARROW, WIDE):
        page.set_viewport_size(size)
        sizes = "[document.documentElement.scrollWidth, document.documentElement.clientWidth]"
        assert len(set(page.evaluate(sizes))) == 1
