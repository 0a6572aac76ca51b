"""How long links and sessions last, on a clock that the test moves."""

from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from yarl import URL

from console.web.sessions import Session, Sessions
from schemas.config import Config
from tests.support.clock import MovableClock


def later(folder, hours, **console):
    config = Config(data_dir=folder, console=console)
    (clock := MovableClock()).advance(hours * 3600)
    return Sessions(config, clock=clock)


def test_a_link_lasts_an_hour(tmp_path):
    for hours, works in ((0.9, True), (1.1, False)):
        code = URL(later(tmp_path, 0).new_link()).query["code"]
        assert later(tmp_path, hours).redeem(code) is works


def test_a_session_lasts_as_long_as_the_setting_now_says(tmp_path):
    later(tmp_path, 0).begin(
        make_mocked_request("GET", "/"), response := web.Response(), Session("ann", "Ann", "viewer")
    )
    [cookie] = response.cookies.values()
    request = make_mocked_request("GET", "/", {"Cookie": f"{cookie.key}={cookie.value}"})
    assert later(tmp_path, 7.9).current(request).person == "ann"
    assert later(tmp_path, 8.1).current(request) is None
    assert later(tmp_path, 2, session_hours=1).current(request) is None
