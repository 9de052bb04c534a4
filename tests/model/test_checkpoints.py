import gzip
import hashlib
import http.server
import io
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gdown
import huggingface_hub
import pytest
import torch
from gdown.download import CHUNK_SIZE as CUT
from safetensors.torch import load_file, save_file

import maialens
from maialens import HookedMaia
from maialens.model import checkpoints
from maialens.paper.settings import Settings
from maialens.paper.study import Study
from maialens.plumbing import downloads
from maialens.plumbing.downloads import DownloadError
from maialens.reports.chess_study.maia1_networks import maia1_networks
from tests.helpers import close, shared_file

HUB_PATH = "/shermansiu/maia2-rapid/resolve/main/original/model.pt"
resumes_exactly = pytest.mark.skipif(
    not hasattr(gdown.exceptions, "DownloadError"), reason="needs a later gdown than 5"
)


@pytest.fixture
def weights(model, tmp_path):
    return load_file(model.save_pretrained(tmp_path / "saved"))


@pytest.fixture
def released(weights, tmp_path, monkeypatch):
    """The bytes of a file that stands in for "rapid", and is long enough to be cut."""
    state = {"model_state_dict": {f"module.{k}": v for k, v in weights.items()}}
    state["optimizer_state_dict"] = {"moments": torch.rand(CUT // 2)}
    torch.save(state, buffer := io.BytesIO())
    monkeypatch.chdir(tmp_path)
    return buffer.getvalue()


@pytest.fixture
def serve_from(released, tmp_path, monkeypatch):
    """Points both sources of "rapid" at a port of this machine, with an empty cache for the hub."""

    def point_at(port):
        host, sha256 = f"http://127.0.0.1:{port}", hashlib.sha256(released).hexdigest()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "a-made-up-token")
        monkeypatch.setitem(checkpoints.RELEASED, "rapid", (f"{host}/drive", sha256))
        settings = {
            "ENDPOINT": host,
            "HUGGINGFACE_CO_URL_TEMPLATE": host + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(host)

    return point_at


@pytest.fixture
def server(released, serve_from, monkeypatch):
    """`drive` and `hub` say how each source answers. `requests` has each one's first byte."""
    state = SimpleNamespace(drive="whole", hub="absent", requests=[], ranges=True, token=None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.path != HUB_PATH or state.hub == "absent":
                return self.send_error(404)
            state.token = self.headers["Authorization"]
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", "b" * 64)
            self.send_header("Content-Length", str(len(released)))
            return self.end_headers()

        def do_GET(self):
            if self.path not in (HUB_PATH, "/drive"):
                return self.send_error(404)
            source = "hub" if self.path == HUB_PATH else self.path.strip("/")
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.requests.append((source, start))
            if (how := getattr(state, source)) == "absent":
                return self.send_error(404)
            body = released[::-1] if how.startswith("other") else released
            start *= state.ranges
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            return self.wfile.write(body[start : CUT if "cut" in how and not start else None])

    monkeypatch.setattr(downloads, "RETRIES", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        serve_from(httpd.server_port)
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        httpd.shutdown()


def test_a_released_model_is_downloaded_once_and_again_if_damaged(
    server, model, private_cache, capsys
):
    for _ in range(2):
        loaded = HookedMaia.from_pretrained("rapid")
        assert (loaded.name, loaded.fingerprint) == ("rapid", model.fingerprint)
        assert server.requests == [("drive", 0)]
    assert re.search(r"(?s)100%.*from the authors' Google Drive", capsys.readouterr().err)
    (private_cache / "models" / "rapid_model.pt").write_bytes(b"damaged")
    assert HookedMaia.from_pretrained("rapid").fingerprint == model.fingerprint
    (probe := private_cache / "probe").touch()
    assert checkpoints.locate("rapid").stat().st_mode == probe.stat().st_mode


@pytest.mark.parametrize("drive", ["absent", "other", "cut"])
def test_the_hubs_copy_stands_in_and_is_named(server, released, private_cache, capsys, drive):
    server.drive, server.hub = drive, "whole"
    assert HookedMaia.from_pretrained("rapid").name == "rapid"
    assert "Got rapid_model.pt from a third party's copy" in capsys.readouterr().err
    assert server.token == "Bearer a-made-up-token"
    assert list((private_cache / "models").iterdir()) == []
    server.requests = []
    assert checkpoints.locate("rapid").read_bytes() == released
    assert server.requests == []


def test_a_damaged_copy_in_the_hubs_cache_is_fetched_again(server, released):
    server.drive, server.hub = "absent", "whole"
    checkpoints.locate("rapid").write_bytes(released[::-1])
    assert checkpoints.locate("rapid").read_bytes() == released


def test_offline_nothing_is_asked_for_and_the_hubs_cache_is_used(server, monkeypatch):
    server.hub = "whole"
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        for name in ("rapid", "maia-1500"):
            with pytest.raises(DownloadError, match=r"(?s)HF_HUB_OFFLINE.*pass its path"):
                maialens.load_model(name)
    assert (server.requests, server.token) == ([], None)
    cached = huggingface_hub.hf_hub_download("shermansiu/maia2-rapid", "original/model.pt")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert checkpoints.locate("rapid") == Path(cached)


def test_a_server_that_never_answers_is_given_up_at_once(server, serve_from, released, monkeypatch):
    server.hub = "whole"
    on_hub = ("shermansiu/maia2-rapid", "original/model.pt")
    cached = downloads.fetch_from_hub(*on_hub, loader="load_model")
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        serve_from(silent.getsockname()[1])
        start = time.monotonic()
        assert downloads.fetch_from_hub(*on_hub, loader="load_model") == cached
        cached.unlink()
        for name in ("rapid", "maia3-5m", "othello-synthetic"):
            with pytest.raises(DownloadError, match=r"(?s)cannot be reached.*pass its path"):
                maialens.load_model(name)
        assert time.monotonic() - start < 10


@pytest.mark.parametrize("how", ["other", "absent"])
def test_no_source_is_believed_without_the_checksum(server, private_cache, how):
    server.drive = server.hub = how
    with pytest.raises(
        DownloadError,
        match=r"Get it from http.*/drive .*from_pretrained\('path/to/rapid_model.pt'\)",
    ) as caught:
        HookedMaia.from_pretrained("rapid")
    assert server.requests == [("drive", 0), *[("hub", 0)] * (how == "other")]
    assert "kept" not in str(caught.value)
    assert list((private_cache / "models").iterdir()) == []


@resumes_exactly
@pytest.mark.parametrize(
    ("first", "ranges", "starts"),
    [("cut", True, [0, CUT]), ("cut", False, [0, CUT, 0]), ("other, cut", True, [0, CUT, 0])],
)
def test_a_dropped_download_goes_on_or_else_starts_afresh(server, model, first, ranges, starts):
    server.drive, server.ranges = first, ranges
    with pytest.raises(DownloadError, match=f"The {CUT:,} bytes that arrived are kept"):
        HookedMaia.from_pretrained("rapid")
    server.drive = "absent"
    with pytest.raises(DownloadError, match=f"The {CUT:,} bytes that arrived are kept"):
        HookedMaia.from_pretrained("rapid")
    server.drive, server.requests = "whole", []
    assert HookedMaia.from_pretrained("rapid").fingerprint == model.fingerprint
    # gdown opens the address before it asks for a range.
    assert server.requests == [("drive", start) for start in starts]


@resumes_exactly
def test_a_dropped_connection_is_taken_up_in_the_same_call(server, model, monkeypatch):
    server.drive = "cut"
    monkeypatch.setattr(downloads, "RETRIES", 1)
    assert HookedMaia.from_pretrained("rapid").fingerprint == model.fingerprint
    assert server.requests == [("drive", 0), ("drive", CUT)]


def test_a_dropped_download_is_finished_by_the_next_call(server, released):
    server.drive = "cut"
    with pytest.raises(DownloadError, match="bytes that arrived are kept"):
        checkpoints.locate("rapid")
    assert checkpoints.locate("rapid").read_bytes() == released
    assert server.requests[-1] == ("drive", CUT)


def test_tqdm_disable_silences_a_downloads_bar(server, monkeypatch, capsys):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    checkpoints.locate("rapid")
    assert "100%" not in capsys.readouterr().err


def test_two_callers_share_one_download(server):
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(checkpoints.locate, ["rapid", "rapid"]))) == 1
    assert server.requests == [("drive", 0)]


def test_the_official_packages_file_is_used_only_if_it_is_whole(server, released, model, capsys):
    (path := Path("maia2_models", "rapid_model.pt")).parent.mkdir()
    path.write_bytes(released)
    assert HookedMaia.from_pretrained("rapid").fingerprint == model.fingerprint
    assert server.requests == []
    assert f"Using {path.absolute()}" in capsys.readouterr().err
    path.write_bytes(released[:-1])
    assert HookedMaia.from_pretrained("rapid").fingerprint == model.fingerprint
    assert (server.requests, path.read_bytes()) == ([("drive", 0)], released[:-1])


def test_a_checkpoint_is_known_by_its_content_and_not_its_name(released, tmp_path, monkeypatch):
    monkeypatch.setitem(checkpoints.RELEASED, "blitz", ("", hashlib.sha256(released).hexdigest()))
    (path := tmp_path / "rapid_model.pt").write_bytes(released)
    assert HookedMaia.from_pretrained(path).name == "blitz"
    games, evals = maialens.bundled_games(), maialens.bundled_evaluations()
    for options, speed in (
        ({}, "blitz"),
        ({"speed": None}, "blitz"),
        ({"speed": "rapid"}, "rapid"),
    ):
        study = Study(tmp_path / "out", path, games, evals, settings=Settings.full(), **options)
        assert study.made_by["speed"] == study.sources.names()["speed"] == speed
    torch.save(torch.load(path) | {"epoch": 2}, other := tmp_path / "blitz_model.pt")
    assert HookedMaia.from_pretrained(other).name == f"{tmp_path.name}/blitz_model.pt"
    assert HookedMaia.from_pretrained(checkpoints.locate("mini")).name == "mini"


def test_maia1s_files_are_known_by_their_content(tmp_path):
    folder = shutil.copytree(shared_file("maia1"), tmp_path / "nine", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    assert len(maia1_networks(folder, "cpu")) == 9
    shutil.copyfile(folder / "maia-1900.pb.gz", path := folder / "maia-1100.pb.gz")
    assert maialens.load_model(path).name == "maia-1900"
    with pytest.raises(ValueError, match="is not the released maia-1100"):
        maia1_networks(folder, "cpu")
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), 1))
    assert maialens.load_model(path).name == "nine/maia-1100.pb.gz"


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
