"""What needs no engine."""

import pytest

from nla_megatron import Client, InputError, Verbalizer
from nla_megatron.cli import serve
from nla_megatron.serving.server import warn_if_open
from tests.commands import run_here
from tests.generation.encoder_decoder.t5 import save_tiny_t5
from tests.launch import free_port
from tests.tiny import save_tiny_model, tiny_vectors


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("127.0.0.1", "", False), (None, "", False), ("0.0.0.0", "", True), ("0.0.0.0", "k", False)],
)
def test_an_open_address_without_a_key_draws_a_warning(monkeypatch, capsys, host, key, warns):
    monkeypatch.setenv("NLA_API_KEY", key)
    warn_if_open(host)
    assert ("NLA_API_KEY" in capsys.readouterr().err) == warns


def test_the_client_says_when_no_server_answers():
    with pytest.raises(ConnectionError, match="no answer from"):
        Client(f"http://127.0.0.1:{free_port()}").explain(tiny_vectors(1))


def test_a_verbalizer_without_a_sidecar_is_refused_before_it_loads(tmp_path):
    with pytest.raises(InputError, match="no sidecar that records a marker"):
        Verbalizer(save_tiny_model(tmp_path))


def test_serve_refuses_an_encoder_decoder_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(serve, "start_importing", lambda: None)  # which would outlive the test
    save_tiny_t5(tmp_path, flan=False)
    with pytest.raises(InputError, match=f"{tmp_path} is an encoder-decoder"):
        run_here("serve", tmp_path, "--port=0")
