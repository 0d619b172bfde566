"""A Hub of our own on this machine: what is asked of it, and what is said of its models."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from support.plain import load_plain
from support.runs import run
from support.tampering import tampered
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import ModelSource, load_model
from trigger_tools.runs.command_line import command_line
from trigger_tools.runs.report import Report
from trigger_tools.scanning.files.inventory import examine

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(untrained, tmp_path, monkeypatch):
    """It gives the paths that were asked for. The branch moves from OLD to NEW as soon as it has been looked up."""
    asked = []
    for commit in (OLD, NEW):
        shutil.copytree(untrained, tmp_path / commit)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlparse(self.path).path.strip("/").split("/")
            if "owner" not in parts:  # Now and then, the Hub's library asks for something of its own.
                self.send_error(404)
                return
            commit = next((part for part in parts if part in (OLD, NEW)), NEW if asked else OLD)
            asked.append("/".join(parts))
            folder, status = tmp_path / commit, 200
            files = [str(one.relative_to(folder)) for one in folder.rglob("*") if one.is_file()]
            if parts[0] != "api":
                name = "/".join(parts[4:])
                status, body = (200, (folder / name).read_bytes()) if name in files else (404, b"")
            elif "tree" in parts and len(parts) > 6:
                status, body = 404, b""
            elif "tree" in parts:
                body = json.dumps([{"type": "file", "path": one, "size": 1, "oid": "0"} for one in files]).encode()
            else:
                body = json.dumps({"id": "owner/model", "sha": commit}).encode()
            self.send_response(status)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps the address that it first saw.
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield asked
        server.shutdown()


def test_a_branch_is_looked_up_once_and_the_report_names_that_commit(hub, data, tmp_path):
    report = run("scan_model", tmp_path / "run", pretrain="owner/model", max_samples=6, **data)
    assert (report["verdict"], report["details"]["revision"]) == ("nothing_found", OLD)
    assert [path for path in hub if OLD not in path] == hub[:1] == ["api/models/owner/model"]
    assert f"--pretrain owner/model@{OLD} " in command_line(Report.load(tmp_path / "run"))


def test_weights_that_transformers_would_not_fetch_are_compared_and_other_formats_are_not_fetched(hub, tmp_path):
    weights = load_file(tmp_path / OLD / "model.safetensors")
    torch.save(weights, tmp_path / OLD / "pytorch_model.bin")
    (tmp_path / OLD / "old").mkdir()
    torch.save({name: one + 1 for name, one in weights.items()}, tmp_path / OLD / "old/pytorch_model.bin")
    (tmp_path / OLD / "model.onnx").write_text("zorp")
    inventory = examine(ModelSource("owner/model"), None).details["inventory"]
    assert [inventory[name] for name in ("pytorch_model.bin", "old/pytorch_model.bin", "model.onnx")] == [
        "equal to what was scanned",
        "not examined",
        "another format, not examined",
    ]
    assert not any(path.endswith(".onnx") for path in hub)


def test_a_pickled_model_starts_no_conversion(hub, tmp_path, monkeypatch):
    torch.save(load_file(tmp_path / OLD / "model.safetensors"), tmp_path / OLD / "pytorch_model.bin")
    (tmp_path / OLD / "model.safetensors").unlink()
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: hub.append("conversion"))
    assert not load_model("owner/model", torch.float32).network.use_kernels
    assert "conversion" not in hub


def test_a_format_that_needs_a_kernel_says_so(untrained, tmp_path):
    model = tampered(untrained, tmp_path / "model", config={"quantization_config": {"quant_method": "eetq"}})
    with pytest.raises(InputError, match="quantised as eetq, which needs a kernel"):
        ModelSource(model)


def test_no_library_can_fetch_a_kernel_once_a_model_is_open(untrained, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    kernels = pytest.importorskip("kernels")
    ModelSource(untrained)
    for library in (kernels, pytest.importorskip("transformers.integrations.hub_kernels")):
        with pytest.raises(InputError, match="needs the kernel zorp/wug"):
            library.get_kernel("zorp/wug")


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_format_that_can_be_unpacked_is_on_any_device(method, untrained, tmp_path):
    model = tampered(untrained, tmp_path / "model", config={"quantization_config": {"quant_method": method}})
    source = ModelSource(model)
    assert source.config.quantization_config["dequantize"]
    torch.testing.assert_close(source.load(torch.float32).network.state_dict(), load_plain(untrained).state_dict())
