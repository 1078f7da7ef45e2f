"""The real command, in a real browser. The models are made once, and each file has its servers."""

import contextlib
import json
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright

from tests.commands import read_json_lines
from tests.explorer import study
from tests.explorer.restarts import Restartable
from tests.explorer.tabs import Tab
from tests.launch import python


@pytest.fixture(autouse=True)
def one_thread():
    """Beside a server and a browser, torch's threads would spend their time waiting for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    study.save_models(folder := tmp_path_factory.mktemp("explore"))
    python("-m", study.__name__, folder)
    return folder


@pytest.fixture(scope="session")
def api(folder):
    return json.loads((folder / "api.json").read_text())


@pytest.fixture
def written(folder):
    """The records that `explain --text` wrote."""
    return read_json_lines(folder / "text.jsonl")


@pytest.fixture(scope="module")
def restartable(folder, tmp_path_factory):
    with contextlib.closing(Restartable(folder, tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture
def server(restartable):
    """It has the usual models, whichever the test before left it with."""
    return restartable.running_with()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs a browser: install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_context()


@pytest.fixture
def new_tab(browser):
    """No tab may meet an error in its scripts, or ask another server for anything."""
    tabs = {}

    def open_tab(url):
        tabs[tab := Tab(browser, str(url))] = str(url)
        return tab

    yield open_tab
    for tab, url in tabs.items():
        tab.page.close()
        assert tab.errors == []
        assert [other for other in tab.requests if not other.startswith(url)] == []


@pytest.fixture
def tab(new_tab, server):
    return new_tab(server.url).limit()
