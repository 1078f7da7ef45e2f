"""A view saved in bf16 opens in a restarted server, and is steered. It needs no browser."""

import json

import httpx
import pytest
import torch

from tests.explorer import study
from tests.serving.servers import TLS, running

DEVICE = pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"
GREEDY = {"temperature": 0, "max_new_tokens": study.NEW_TOKENS}


def events(server, route, **request):
    response = httpx.post(f"{server.url}/api/{route}", timeout=600, verify=TLS, **request)
    found = [json.loads(line) for line in response.raise_for_status().content.splitlines()]
    assert not [event for event in found if "error" in event]
    return found


def steered(server, view, strength):
    """Return the two continuations after the last token, whose explanation is edited."""
    last = view["records"][-1]
    body = {"source": view["source"], "sampling": GREEDY, "strength": strength}
    body |= {"place": last["n_raw_tokens"] - 1, "length": last["n_raw_tokens"]}
    body |= {"original": last["explanation"], "edited": study.EDIT}
    pair = {key: x for event in events(server, "steer", json=body) for key, x in event.items()}
    return pair["original"], pair["steered"]


@pytest.mark.parametrize("device", [DEVICE])
def test_a_view_saved_in_bf16_is_reopened_after_a_restart_and_steered(device, tmp_path):
    study.save_models(tmp_path)
    command = ["explore", tmp_path / "av", f"--reconstructor={tmp_path / 'ar'}", "--bf16"]
    with running(tmp_path, *command, cold=False) as server:
        [view] = events(server, "read", json={"text": study.STORY})
        assert view["models"]["verbalizer"]["precision"] == "bfloat16"
        place = view["records"][-1]["n_raw_tokens"] - 1
        body = {"source": view["source"], "places": [place], "sampling": GREEDY}
        [said] = events(server, "explain", json=body)[-1]
        view["records"][-1] |= {"explanation": said["explanation"], "status": said["status"]}
        original, changed = before = steered(server, view, 4)
        saved = "".join(event["text"] for event in events(server, "jsonl", json=view))
    assert original != changed and "activation_vector" in saved

    with running(tmp_path, *command, cold=False) as server:
        [opened] = events(server, "open?name=view.jsonl", content=saved.encode())
        assert opened["source"] == view["source"]  # the text's ids, and not the file's vectors
        assert opened["input"] == {"text": study.STORY}
        assert steered(server, opened, 4) == before
        assert steered(server, opened, 0) == (original, original)
