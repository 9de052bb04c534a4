import functools
import hashlib
import http.server
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from maialens import HookedMaia
from maialens.downloads import DownloadError
from maialens.model import checkpoints
from tests.helpers import close


@pytest.fixture
def weights(model, tmp_path):
    return load_file(model.save_pretrained(tmp_path / "saved"))


@pytest.fixture
def server(tmp_path, weights, monkeypatch):
    """Stands in for the host of "rapid", on this machine."""
    served = tmp_path / "served"
    served.mkdir()
    torch.save(
        {"model_state_dict": {f"module.{k}": v for k, v in weights.items()}}, served / "whole"
    )
    whole = (served / "whole").read_bytes()
    (served / "other").write_bytes(b"<html>Quota exceeded</html>")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path != "/cut":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            return self.wfile.write(whole[:1000])

    def serve(name):
        url = f"http://127.0.0.1:{httpd.server_port}/{name}"
        monkeypatch.setitem(checkpoints.RELEASED, "rapid", (url, hashlib.sha256(whole).hexdigest()))
        return requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=served)
    ) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        httpd.shutdown()


def test_a_released_model_is_downloaded_once_and_again_if_damaged(
    server, model, private_cache, capsys
):
    requests = server("whole")
    for _ in range(2):
        loaded = HookedMaia.from_pretrained("rapid")
        assert (loaded.name, loaded.fingerprint, len(requests)) == ("rapid", model.fingerprint, 1)
    assert "100%" in capsys.readouterr().err
    (private_cache / "models" / "rapid_model.pt").write_bytes(b"damaged")
    assert HookedMaia.from_pretrained("rapid").fingerprint == model.fingerprint


@pytest.mark.parametrize("name", ["cut", "other", "absent"])
def test_a_broken_download_leaves_nothing_and_says_what_to_do(server, private_cache, name):
    server(name)
    with pytest.raises(
        DownloadError,
        match=rf"Get it from http.*/{name} .*from_pretrained\('path/to/rapid_model.pt'\)",
    ):
        HookedMaia.from_pretrained("rapid")
    assert list((private_cache / "models").iterdir()) == []


def test_the_released_checksums_are_the_official_packages(oracle):
    import maia2.model

    official = {
        name: (asset["url"], asset["sha256"]) for name, asset in maia2.model._MODEL_ASSETS.items()
    }
    assert official == checkpoints.RELEASED


def test_a_folder_round_trips_with_its_sizes(model, positions, tmp_path):
    model.save_pretrained(tmp_path / "mini")
    loaded = HookedMaia.from_pretrained(tmp_path / "mini", "cpu")
    assert (loaded.cfg, loaded.training, loaded.name) == (
        model.cfg,
        False,
        "mini/model.safetensors",
    )
    close(loaded(positions).aux_logits, model(positions).aux_logits, 0)
    assert not any(weight.requires_grad for weight in loaded.parameters())


def test_the_official_keys_go_both_ways(official, full_size, tmp_path):
    save_file(official.state_dict(), tmp_path / "model.safetensors")
    assert (
        HookedMaia.from_pretrained(tmp_path / "model.safetensors").fingerprint
        == full_size.fingerprint
    )
    with pytest.raises(FileExistsError, match="not written by maialens"):
        full_size.save_pretrained(tmp_path)
    ours = load_file(full_size.save_pretrained(tmp_path / "ours"))
    torch.testing.assert_close(ours, dict(official.state_dict()))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_but_weights_is_unpickled(tmp_path):
    torch.save({"model_state_dict": Payload(tmp_path / "touched")}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="only weights"):
        HookedMaia.from_pretrained(tmp_path / "a.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(("suffix", "save"), [(".pt", torch.save), (".safetensors", save_file)])
def test_unsound_checkpoints_are_refused_for_their_cause(weights, tmp_path, suffix, save):
    path = tmp_path / f"a{suffix}"
    faults = {
        "not a Maia-2 checkpoint": {"weight": torch.zeros(3)},
        "lacks last_ln.bias": {k: v for k, v in weights.items() if k != "last_ln.bias"},
        "unknown extra": weights | {"extra": torch.zeros(1)},
        "wrong shape for fc_1.bias": weights | {"fc_1.bias": torch.zeros(1858)},
        "NaN or infinity in fc_3.bias": weights | {"fc_3.bias": torch.tensor([torch.nan])},
    }
    for message, content in faults.items():
        save(content, path)
        with pytest.raises(ValueError, match=message):
            HookedMaia.from_pretrained(path)
    whole = path.read_bytes()
    for length in (0, 5, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut off"):
            HookedMaia.from_pretrained(path)


def test_a_later_format_and_an_unknown_name_are_refused(weights, tmp_path):
    save_file(weights, tmp_path / "a.safetensors", {"maialens_format": "99"})
    with pytest.raises(ValueError, match="Upgrade maialens"):
        HookedMaia.from_pretrained(tmp_path / "a.safetensors")
    with pytest.raises(FileNotFoundError, match="mini, rapid, blitz"):
        HookedMaia.from_pretrained("rapit")
