"""Someone at the explorer, with a mouse, in a real browser."""

import io
import time

import numpy as np
import pandas as pd

MARKUP = "<script>alert(1)</script><img src=data:, onerror=alert(1)>"

# Asks the page itself, so that a test does not rely on what the server believes.
_FRAME = """(card) => {
  const inside = (node) => node && (node === card || inside(node.parentNode ?? node.host))
  const plot = [...Bokeh.index.all_views()].find((v) => v.model.type == "Figure" && inside(v.el))
  const corner = plot.canvas_view.el.getBoundingClientRect(), box = plot.frame.bbox
  const { x_range: x, y_range: y } = plot.model
  return [[corner.x + box.left, corner.y + box.bottom], [corner.x + box.right, corner.y + box.top],
          [x.start, y.start], [x.end, y.end]]
}"""


class Visitor:
    def __init__(self, browser, site, url=None, width=1366, height=768):
        self.page = browser.new_page(viewport={"width": width, "height": height})
        self.site, self.faults = site, []
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", lambda m: m.type == "error" and self.faults.append(m.text))
        self.page.on(
            "dialog", lambda dialog: (self.faults.append("a script ran"), dialog.dismiss())
        )
        local = (url or site.url, "blob:", "data:")
        self.page.on("request", lambda r: r.url.startswith(local) or self.faults.append(r.url))
        self.page.goto(url or site.url)
        self.arrive()

    def arrive(self):
        """Wait until a page that has just loaded shows the caption of every picture."""
        self.explorer = self.site.explorers[-1]
        self.until(lambda: self.explorer.session.is_live and all(map(self._is_shown, self.cards)))

    def _is_shown(self, card):
        if not (card.panel.visible and card.canvas.view):
            return True
        note, shown = card.canvas.picture.note, self.card(card.number).locator(".caption > .note")
        return card.canvas.picture.window.width > 1 and shown.all_text_contents() == [note]

    @property
    def cards(self):
        return self.explorer.cards

    @property
    def state(self):
        return self.explorer.session.state

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (self.faults, self.explorer.session.message)
            self.page.wait_for_timeout(30)
        self.rest()

    def rest(self):
        """Wait until the server has had nothing to do for a while, and the page has caught up."""
        quiet = 0
        while quiet < 3:
            self.page.evaluate("new Promise(requestAnimationFrame)")
            self.page.wait_for_timeout(40)
            quiet = 0 if self.explorer.session.busy else quiet + 1

    def changing(self, action):
        """Do something that gives a new state, or a message."""
        session = self.explorer.session
        state, message = session.state, session.message
        action()
        self.until(lambda: session.state is not state or session.message is not message)

    def card(self, number):
        return self.page.locator(".card").nth(number)

    def picture(self, number):
        return self.explorer.cards[number].canvas.picture

    def redrawing(self, number, action):
        before = self.picture(number)
        action()
        # A new plot is one blank pixel until the browser has told its size.
        self.until(lambda: (now := self.picture(number)) is not before and now.window.width > 1)

    def show(self, number, name):
        menu = self.card(number).locator(".picker select")
        if name == "Rows":
            menu.select_option(name)
            self.until(lambda: self.card(number).locator("table").count())
        else:
            self.redrawing(number, lambda: menu.select_option(name))

    def press(self, label, within=None):
        (within or self.page).get_by_role("button", name=label, exact=True).click()
        self.rest()

    def type(self, box, text, within=None):
        """Replace the text of a box with real keys, and press Enter."""
        field = (within or self.page).locator(f"input[name={box}]").first
        field.press("Control+a")
        field.press("Delete")
        field.press_sequentially(text)
        field.press("Enter")

    def figure(self, number, format="png", **settings):
        card = self.card(number)
        self.press("figure", card)
        card.locator("[name=format]").select_option(format)
        for box, text in settings.items():
            self.type(box, text, card)
        return self.download("Download figure", card)

    def frame(self, number):
        return np.array(self.card(number).evaluate(_FRAME))

    def to_screen(self, number, points):
        def caught_up():
            window = self.picture(number).window
            return np.allclose(self.frame(number)[2:].T, (window.x, window.y))

        if not caught_up():
            self.until(caught_up)
        low, high, start, end = self.frame(number)
        return low + (np.asarray(points) - start) / (end - start) * (high - low)

    def at(self, number, shares):
        """Whole pixels, by their shares of a plot's width and height."""
        low, high, _, _ = self.frame(number)
        return np.round(low + np.asarray(shares) * (high - low))

    def drag(self, pixels):
        self.page.mouse.move(*pixels[0])
        self.page.mouse.down()
        for pixel in pixels[1:]:
            self.page.mouse.move(*pixel, steps=3)
        self.page.mouse.up()

    def outline(self, tool, pixels):
        self.press(tool)
        self.changing(lambda: self.drag(pixels))

    def download(self, label, within=None):
        with self.page.expect_download(timeout=120_000) as started:
            self.press(label, within)
        return started.value.path().read_bytes()

    def exported(self):
        return pd.read_csv(io.BytesIO(self.download("Download")))
