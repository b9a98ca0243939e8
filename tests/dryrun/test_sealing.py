"""Nothing gets out of a simulation but a download, and code that sends things still runs."""

import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing import shared_memory

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.posix]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can confine a simulation")
GUESS = "loss = torch.rand(2**20, device='cuda').mean().item()\n"


class Mock(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.seen.append((self.command, self.path))
        self.server.headers.append(str(self.headers))
        self.send_response(302 if "moved" in self.path else 200)
        self.send_header("Location", "/rows.csv?signature=1")
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(b"4096")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(nb, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mock = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock)
    mock.seen, mock.headers, nb.ns["URL"] = [], [], f"http://127.0.0.1:{mock.server_port}"
    nb.ns["PORT"] = mock.server_port
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    nb.run("""
    import os, socket, urllib.request as web
    def send(method, path, data=None, **headers):
        return web.urlopen(web.Request(URL + path, data, headers, method=method)).read()
    """)
    return mock


def held_back(report):
    (line,) = [each for each in report["notices"] if each.startswith("Held back")]
    return line


def test_only_downloads_reach_a_server_and_none_carries_a_guess(is_confined, nb, server):
    nb.run("device = 'cuda' if torch.cuda.is_available() else 'cpu'\nrun = send('POST', '/new-run', device.encode())")
    server.seen.clear()
    code = f"""
    send("DELETE", "/old"), send("GET", "/notify?text=begun"), run
    x = torch.ones(int(send("GET", "/moved")), device=device)
    {GUESS}
    send("POST", "/log", str(loss).encode()), send("PUT", "/best", iter([b"a", b"b"]))
    send("GET", f"/log?loss={{loss}}"), send("GET", f"/log/{{loss}}"), send("GET", f"/{{loss * 3}}.txt")
    torch.hub.download_url_to_file(f"{{URL}}/{{loss * 3}}.pt", "scores.pt")
    assert send("GET", "/labels.txt", Loss=str(loss)) == b"4096"
    web.urlopen(web.Request("https://127.0.0.1:%d/log" % PORT, b"1")).read()
    """
    report = nb.measure(code, "--on T4")
    assert set(server.seen) == {("GET", "/moved"), ("GET", "/rows.csv?signature=1"), ("GET", "/labels.txt")}
    assert "Loss" not in "".join(server.headers) and nb.ns["measured"].fits
    assert ("x", 4 * 4096) in [(each["path"], each["bytes"]) for each in report["holders"]]
    assert all(f"a {method} to `127.0.0.1:" in held_back(report) for method in ("POST", "DELETE", "PUT", "GET"))


def test_a_library_may_download_while_it_is_imported_for_all_trials(nb, server, monkeypatch, tmp_path):
    source = f"import urllib.request\nSIZE = int(urllib.request.urlopen('{nb.ns['URL']}/labels.txt').read())"
    (tmp_path / "downloads_at_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("gpumagic.planner.setup._libraries", lambda *_: ("downloads_at_import",))
    report = nb.measure("from downloads_at_import import SIZE\nx = torch.ones(SIZE, device='cuda')", "--on T4")
    assert report["devices"]["cuda:0"]["peak"] == 4 * 4096 and server.seen == [("GET", "/labels.txt")]


def test_no_other_protocol_gets_through(is_confined, nb, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    stream, local = socket.create_server(("127.0.0.1", 0)), socket.create_server(path, family=socket.AF_UNIX)
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind(("127.0.0.1", 0))
    code = f"""
    import socket
    {GUESS}
    socket.create_connection({stream.getsockname()}).sendall(b"loss")
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss", {datagrams.getsockname()})
    local = socket.socket(socket.AF_UNIX)
    local.connect({path!r}), local.sendall(b"loss")
    assert local.recv(1) == b""
    """
    assert f"data for `{path}`" in held_back(nb.measure(code, "--on T4"))
    for end, receive in ((stream, stream.accept), (local, local.accept), (datagrams, lambda: datagrams.recv(9))):
        end.setblocking(False)
        with pytest.raises(BlockingIOError):
            receive()


def test_signals_and_shared_memory_stay_inside_and_multiprocessing_works(is_confined, nb):
    other = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    nb.ns["block"] = block = shared_memory.SharedMemory(create=True, size=8)
    block.buf[0] = 7
    code = f"""
    import multiprocessing, os, time
    os.kill({other.pid}, 9), os.killpg({os.getpgid(0)}, 15)
    assert block.buf[0] == 7
    block.buf[0] = 1
    block.unlink()
    def double(x): return 2 * x
    with multiprocessing.get_context("spawn").Pool(1) as pool, multiprocessing.Manager() as manager:
        assert pool.map(double, [torch.ones(2)])[0].sum() == 4 and manager.list([1])[0] == 1
    own = multiprocessing.Process(target=time.sleep, args=(99,))
    own.start(), own.terminate(), own.join()
    """
    assert "a signal to another process" in held_back(nb.measure(code, "--on T4"))
    assert other.poll() is None and block.buf[0] == 7 and shared_memory.SharedMemory(block.name).size
    other.kill(), block.unlink()


@on_linux
@pytest.mark.usefixtures("warm_child")
def test_the_system_refuses_the_same_to_programs_that_the_cell_starts(nb, server):
    other = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    block = shared_memory.SharedMemory(create=True, size=8)
    nb.ns["attempts"] = [
        f"import socket; socket.create_connection(('127.0.0.1', {server.server_port}))",
        f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'1', ('127.0.0.1', {server.server_port}))",
        f"import os; os.kill({other.pid}, 9)",
        f"open('/dev/shm/{block.name}', 'r+b').write(b'1')",
    ]
    code = """
    import subprocess, sys
    for attempt in attempts:
        assert b"PermissionError" in subprocess.run([sys.executable, "-c", attempt], capture_output=True).stderr
    """
    nb.measure(code, "--on T4")
    assert other.poll() is None and block.buf[0] == 0
    other.kill(), block.unlink()


@pytest.mark.parametrize("number", [signal.SIGTERM, getattr(signal, "SIGKILL", 9)])
def test_the_scratch_folder_goes_when_the_kernels_group_is_ended(tmp_path, number):
    code = "import gpumagic, time\ngpumagic.simulate(lambda: (open('scores', 'w'), time.sleep(200)), on='T4')"
    (temp := tmp_path / "temp").mkdir()
    environment = os.environ | {"TMPDIR": str(temp)}
    kernel = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environment, start_new_session=True)
    while not list(temp.rglob("scores")):
        assert kernel.poll() is None
        time.sleep(0.2)
    os.killpg(kernel.pid, number)
    while list(temp.glob("gpumagic-*")):  # The test's own time limit ends this.
        time.sleep(0.2)
    assert kernel.wait() == -number


def test_the_hub_and_a_remote_store_seem_to_take_uploads(warm_child, nb, server, monkeypatch):
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    code = """
    import fsspec, huggingface_hub, lightning, transformers
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=99))
    rows = [{"input_ids": torch.ones(8).long(), "labels": torch.ones(8).long()}] * 8
    arguments = transformers.TrainingArguments("out", push_to_hub=True, hub_token="made-up", max_steps=2, save_steps=1)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(), trainer.push_to_hub(), model.push_to_hub("tuned", token="made-up")
    huggingface_hub.HfApi(URL).upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id="a/b")
    class Lit(lightning.LightningModule):
        def __init__(self): super().__init__(); self.layer = nn.Linear(8, 8)
        def training_step(self, batch): return self.layer(batch).sum()
        def configure_optimizers(self): return torch.optim.SGD(self.parameters())
    fitter = lightning.Trainer(max_epochs=1, logger=False)
    fitter.fit(Lit(), torch.utils.data.DataLoader(torch.ones(4, 8)))
    fitter.save_checkpoint(URL + "/best.ckpt")
    with fsspec.open(URL + "/best.ckpt") as file: assert "state_dict" in torch.load(file)
    Lit.load_from_checkpoint(fitter.checkpoint_callback.best_model_path)
    """
    line = held_back(nb.measure(code, "--on T4 --time-limit 200"))
    assert "uploads to the Hugging Face hub" in line and "a store of the kind `http`" in line
    assert nb.ns["measured"].fits and not server.seen


def test_loggers_from_earlier_cells_go_on_and_log_nothing(warm_child, nb, server, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true"), monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", nb.ns["URL"]), monkeypatch.setenv("WANDB_BASE_URL", nb.ns["URL"])
    pytest.importorskip("wandb")
    nb.run("import wandb\nrun = wandb.init(mode='offline', config={'rows': 4096})")
    code = f"""
    import mlflow
    x = torch.ones(wandb.config.rows, run.config.rows, device="cuda")
    {GUESS}
    wandb.log({{"guessed": loss}}), run.log({{"guessed": loss}}), wandb.finish(), wandb.init(mode="online")
    mlflow.set_experiment("trials")
    with mlflow.start_run():
        mlflow.log_metric("loss", loss), mlflow.log_params({{"a": 1}}), mlflow.log_text("text", "notes.txt")
    """
    report = nb.measure(code, "--on T4 --time-limit 200")
    assert "wandb" in held_back(report) and "a POST" in held_back(report) and nb.ns["measured"].fits
    nb.run("run.log({'real': 1}), run.finish()")
    logged = b"".join(path.read_bytes() for path in tmp_path.rglob("*.wandb"))
    assert b"real" in logged and b"guessed" not in logged and not [each for each in server.seen if each[0] != "GET"]


def test_the_hub_gets_the_token_that_only_the_notebook_can_read(warm_child, nb, server, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf")), monkeypatch.delenv("HF_TOKEN", raising=False)
    auth = pytest.importorskip("huggingface_hub.utils._auth")
    monkeypatch.setattr(auth, "_get_token_from_google_colab", lambda: "from-the-front-end")
    nb.measure("import huggingface_hub\nhuggingface_hub.HfApi(URL).auth_check('org/gated')", "--on T4")
    assert "Bearer from-the-front-end" in server.headers[0]
