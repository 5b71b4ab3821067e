"""The Sky view against astropy's projections; and a row's spectrum and image."""

import re
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from threading import Thread

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS
from numpy.testing import assert_allclose
from PIL import Image
from playwright.sync_api import expect

import armillary as arm
from armillary import views
from armillary.views.data.images import image_address
from armillary.views.data.selection import Selection
from armillary.views.plots.base import scene_of
from armillary.views.plots.sky import SkyView
from armillary.views.plots.spectra import Spectrum
from command_line import refusal
from visitor import MARKUP

BANDS = [365, 445, 551, 658, 806, 1220, 2190]


def field(ra, dec, radius, n_rows=600):
    """Positions that fill a circle on the sky."""
    turn, area = np.random.default_rng(0).random((2, n_rows))
    away = 2 * np.arcsin(np.sqrt(area) * np.sin(np.radians(radius) / 2))
    found = SkyCoord(ra * u.deg, dec * u.deg).directional_offset_by(
        360 * turn * u.deg, away * u.rad
    )
    return pd.DataFrame({"ra": found.ra.deg, "dec": found.dec.deg, "x": turn, "y": area})


def scene_with(rows, **options):
    return scene_of(views.Atlas(rows, embedding=["x", "y"], **options), {})


def drawn(view, scene):
    return view.draw(scene, view.home(scene, 500, 400))


def astropy_projection(space):
    wcs, code = WCS(naxis=2), "AIT" if space.is_whole else "ZEA"
    wcs.wcs.ctype = f"RA---{code}", f"DEC--{code}"
    wcs.wcs.crval, wcs.wcs.cdelt = space.centre, (-1, 1)
    wcs.wcs.lonpole = 0 if space.is_whole else 180
    return wcs


@pytest.mark.parametrize(
    ("ra", "dec", "radius"),
    [(189.2, 62.2, 0.02), (0.1, -30, 3), (40, 89.5, 5), (300, -88, 3), (20, 10, 50), (0, 0, 180)],
)
def test_the_sky_is_in_one_piece_and_its_labels_are_true(ra, dec, radius):
    scene, view = scene_with(rows := field(ra, dec, radius)), SkyView()
    picture = drawn(view, scene)
    window, space = picture.window, view.space(scene, picture.window)
    wcs = astropy_projection(space)
    x, y = space.project(rows.ra.to_numpy(), rows.dec.to_numpy())
    assert_allclose((x, y), wcs.wcs_world2pix(rows.ra, rows.dec, 1), atol=1e-6 * radius)
    assert picture.note == "600 rows"
    assert space.is_whole == (radius == 180)
    assert window.pixel[0] == pytest.approx(window.pixel[1])
    assert space.is_whole or np.ptp(window.y) == pytest.approx(2 * radius, rel=0.1)
    back = SkyCoord(*space.unproject(x.astype(float), y.astype(float)).T, unit="deg")
    assert back.separation(SkyCoord(rows.ra, rows.dec, unit="deg")).deg.max() < 1e-4 * radius

    def is_true(x, y, label, axes):
        angles = np.ravel(wcs.wcs_pix2world(x * (1 - 1e-6), y, 1))[axes]  # inside the rim
        off = (angles - float(label.replace("−", "-").strip("°")) + 180) % 360 - 180
        return (abs(off) < window.pixel[0]).any()

    across, up = picture.ticks
    assert all(is_true(at, window.y[0], label, [0]) for at, label in across.items())
    assert all(is_true(window.x[0], at, label, [1]) for at, label in up.items())
    assert all(is_true(*text[:3], [0, 1]) for text in picture.texts)
    assert len(across) + len(up) + len(picture.texts) >= 6


def test_one_of_several_fields_can_be_centred_and_lassoed():
    rows = pd.concat([field(0, -30, 0.1), field(150, 2, 0.1)], ignore_index=True)
    rows = rows.rename(columns={"ra": "a", "dec": "d"})
    with pytest.raises(arm.ArmillaryError, match="no column known as a right ascension"):
        drawn(SkyView(), scene_with(rows))
    rows.loc[0, "a"] = np.nan
    scene = scene_with(rows, sky="a,d")
    assert SkyView().footprint(scene)[0].centre == (0, 0)  # so the edge cuts no field
    view = SkyView.of(["0, -30"], False)
    picture = drawn(view, scene)
    assert picture.note == "1,200 rows: 1 without a, 600 out of view"
    left_half = view.select(scene, picture.window, np.array([(0, -1), (-1, -1), (-1, 1), (0, 1)]))
    assert list(Selection().then("new", left_half).mask(scene.table).compute()) == list(rows.a < 1)
    with pytest.raises(arm.ArmillaryError, match="RA and Dec in degrees"):
        SkyView.of(["north"], False)
    with pytest.raises(arm.ArmillaryError, match="impossible declination"):
        drawn(SkyView(), scene_with(rows, sky="d,a"))


def test_a_spectrum_has_the_rows_errors_and_limits(maps, survey):
    row = int(np.flatnonzero((survey.mag_U == 99) & (survey.mag_B < 90) & (survey.mag_K < 90))[0])
    scene, one = scene_of(maps["plane"], {}), survey.isel(row=row)

    def spectrum(kind):
        view = Spectrum.of(
            scene.atlas.vectors.features, scene.table.schema, {f"{kind}_*": BANDS}, row
        )
        values, errors = ([one[f"{k}_{b}"].item() for b in "UBVRIJK"] for k in (kind, kind + "err"))
        return drawn(view, scene), np.array(values), np.array(errors)

    picture, fluxes, errors = spectrum("flux")
    assert_allclose(picture.marks[0].points.T, [np.log(BANDS), fluxes], rtol=1e-6)
    assert_allclose(picture.lines[-2].points[1::3, 1], fluxes + errors, rtol=1e-5)
    assert picture.axes == ("wavelength", "uJy")

    picture, magnitudes, limits = spectrum("mag")
    assert_allclose(picture.marks[0].points[:, 1], -magnitudes[magnitudes != 99], rtol=1e-6)
    tail, head = picture.lines[-1].points[:2]  # a non-detection points down, to fainter magnitudes
    assert_allclose(tail, (np.log(BANDS[0]), -limits[0]), rtol=1e-6)
    assert head[1] < tail[1]
    assert all(float(label) == pytest.approx(-at) for at, label in picture.ticks[1].items())


def test_a_spectrum_shows_the_columns_behind_the_features():
    values = np.random.default_rng(0).uniform(1, 2, (100, 3))
    fit = partial(arm.SOM, grid=(3, 3), max_iter=2)
    table = pd.DataFrame(values, columns=["f_g", "f_r", "f_i"])
    shapes = fit(features="f_* / f_r", exclude="f_r").fit(table).project(table)
    for placed in shapes, fit().fit(values).project(values):
        scene = scene_of(placed, {})
        (points, *_), *_ = drawn(
            Spectrum.of(scene.atlas.vectors.features, scene.table.schema, [5, 6, 7], 9), scene
        ).marks
        assert_allclose(points.T, [[5, 6, 7], values[9]], rtol=1e-6)


def test_bands_without_a_unit_are_told_for_magnitudes_by_their_range():
    bands = pd.DataFrame(np.random.default_rng(0).normal(20, 1, (60, 3)), columns=list("gri"))
    som = arm.SOM(grid=(3, 3), max_iter=2, features=["colors(g, r, i)", "i"]).fit(bands)
    scene = scene_of(som.project(bands), {})
    view = Spectrum.of(scene.atlas.vectors.features, scene.table.schema, [5, 6, 7], 9)
    (points, *_), *_ = drawn(view, scene).marks
    assert_allclose(points.T, [[5, 6, 7], -bands.iloc[9]], rtol=1e-6)


def test_an_images_address_holds_quoted_values_in_full():
    rows = pd.DataFrame({"RA_ICRS": np.float32([189.12346, 1]), "DE_ICRS": [-1e-5, np.nan]})
    atlas = scene_with(rows.assign(x=[0, 1], y=[1, 0], name="J12+3 /?&{x}#")).atlas
    address = partial(image_address, atlas, "https://example.org/{name}?at={ra},{dec}")
    assert address(0) == "https://example.org/J12%2B3%20%2F%3F%26%7Bx%7D%23?at=189.12346,-0.00001"
    assert address(1) is None


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--image-url 'javascript:alert(1)//{ra}'", "http or https"),
        ("--image-url 'http://{class}/a.png'", "after its host"),
        ("--image-url 'http://localhost/{ra'", "in braces"),
        ("--image-url 'http://localhost/{nonesuch}'", "nonesuch"),
        ("--wavelengths 'flux_*=1,2'", "each of flux_U, flux_B.* but has 1.0, 2.0"),
        ("--wavelengths 'g=1'", "made from mag_U"),
        ("--sky ra,nonesuch", "nonesuch"),
    ],
)
def test_faulty_options_stop_the_explorer_from_starting(maps, option, message):
    assert re.search(message, refusal(f"explore {maps['plane']} --no-browser {option}"))


@pytest.fixture
def cutouts():
    """A server of images, which notes each request's path and headers."""

    class Cutout(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append((self.path, dict(self.headers)))
            Image.new("RGB", (64, 64), "navy").save(image := BytesIO(), "png")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(image.getvalue())

    with ThreadingHTTPServer(("127.0.0.1", 0), Cutout) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_visitor_lassoes_a_bad_corner_and_sees_a_rows_image(visit, maps, survey, cutouts):
    placed = arm.open(maps["plane"]).assign(note=("row", np.full(6000, MARKUP, object)))
    template = cutouts.url + "/cut?ra={ra}&note={note}"
    visitor = visit(placed, color="class", image_url=template, wavelengths={"flux_*": BANDS})
    assert visitor.state.cards[2].view == "Sky"
    visitor.press("enlarge", visitor.card(2))
    visitor.changing(lambda: visitor.type("center", "53.12, -27.8", visitor.card(2)))
    visitor.outline("Box", visitor.to_screen(2, [(-0.126, 0.126), (-0.08, 0.08)]))
    corner = visitor.exported()  # the north-east, which the infrared camera missed
    assert len(corner) > 150
    assert corner["flux_K"].isna().all()
    assert not cutouts.asked

    visitor.press("shrink", visitor.card(2))
    assert f"{len(corner)} selected" in visitor.picture(0).note
    visitor.changing(lambda: visitor.page.mouse.click(*visitor.at(2, (0.5, 0.5))))
    details = visitor.page.locator(".details")
    expect(details.locator("img")).to_have_js_property("naturalWidth", 64, timeout=60_000)
    with visitor.page.context.expect_page() as opened:
        details.get_by_role("link", name="open").click()
    assert opened.value.evaluate("[document.referrer, window.opener]") == ["", None]
    opened.value.close()
    ra = survey["ra"].values[visitor.state.focus.number]
    assert cutouts.asked[0][0].startswith(f"/cut?ra={ra}&note=%3Cscript%3E")
    referrers = [headers.get("Referer") for path, headers in cutouts.asked if "/cut" in path]
    assert referrers == [None, None]
    visitor.faults[:] = [fault for fault in visitor.faults if not fault.startswith(cutouts.url)]
