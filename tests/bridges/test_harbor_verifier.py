"""The network that a task's tests get, and the files of the policy's that they do not."""

import base64
import json
import os
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harbor_tasks import DOCKERFILE, RIGHT, WRONG, make_task, on_host, outputs, play, write_files

import pentagym as pg
from pentagym.bridges.harbor import network, tls
from pentagym.bridges.harbor.tasks.scripts import TestScripts
from pentagym.sandbox.backends import bubblewrap
from pentagym.sandbox.inside.planted import Rules
from pentagym.sandbox.rooted import Entry

PYTHON = 'python3 -c \'assert open("answer.txt").read().strip() == "42"\''
HOST = "127.0.0.2"
"""Stands in for a package index."""


def passing_if(condition):
    script = f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
    return {"tests/test.sh": f"#!/bin/bash\n{script}"}


def fetching(url):
    return f"python3 -S -c 'import urllib.request as r; r.urlopen(\"{url}\")' 2>/dev/null"


@pytest.fixture
def index(monkeypatch):
    """A server of ours that the proxy takes for an outside host. It fails at /broken."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_response(503 if self.path == "/broken" else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(network, "is_outside", lambda address: address == HOST)
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{HOST}:{server.server_port}", asked
        server.shutdown()


def test_the_tests_have_the_declared_network_and_the_policy_has_none(tmp_path, index):
    url, asked = index
    files = passing_if(f"{fetching(url + '/tests')} && grep -q 42 answer.txt")
    make_task(tmp_path / "right", f"{fetching(url + '/policy')}; echo $?", RIGHT, files=files)
    make_task(tmp_path / "wrong", WRONG, files=files)
    listed = 'verifier = {network_mode = "allowlist", allowed_hosts = ["%s"]}'
    for name, settings in {
        "listed": listed % HOST,
        "unlisted": listed % "other.invalid",
        "shut": "environment.allow_internet = false",
        "separate": 'artifacts = ["/app"]\nverifier.environment_mode = "separate"',
    }.items():
        make_task(tmp_path / name, RIGHT, config=settings, files=files)
    found = play(on_host(tmp_path))
    rewards = {name: rollout.reward for name, rollout in found.items()}
    assert rewards == {"right": 1, "wrong": 0, "listed": 1, "unlisted": 0, "shut": 0, "separate": 1}
    assert outputs(found["right"])[0] == "1" and asked == [("/tests", None)] * 4


def test_the_policys_server_is_reached_and_its_processes_cannot_use_the_proxy(tmp_path, index):
    url, asked = index
    steal = (
        "until [ -s /tmp/port ]; do sleep 0.02; done; exec 5<>/dev/tcp/127.0.0.1/$(cat /tmp/port); "
        f"printf 'GET {url}/policy HTTP/1.1\\r\\n\\r\\n' >&5; head -1 <&5 > /tmp/said"
    )
    serve = "python3 -S -m http.server 80 2>/dev/null & until : > /dev/tcp/127.0.0.1/80; do "
    wait = "echo ${http_proxy##*:} > /tmp/port; until [ -s /tmp/said ]; do sleep 0.02; done"
    both = f"{fetching('http://localhost')} && {fetching(url + '/tests')}"
    files = passing_if(f"{wait}; grep -q 407 /tmp/said && {both}")
    make_task(tmp_path, f"{serve}sleep 0.05; done", f"({steal}) &", files=files)
    (rollout,) = play(on_host(tmp_path)).values()
    assert rollout.reward == 1 and asked == [("/tests", None)]


def test_tests_that_lack_the_network_are_an_outage_and_not_a_zero(tmp_path, index):
    url, _ = index
    with socket.socket() as closed, socket.create_server(("127.0.0.3", 0)) as private:
        closed.bind((HOST, 0))
        cases = {
            "refused": fetching(f"http://{HOST}:{closed.getsockname()[1]}"),
            "503": fetching(f"{url}/broken"),
            "this machine": fetching(f"http://127.0.0.3:{private.getsockname()[1]}"),
            "ignores HTTPS_PROXY": "getent hosts index.invalid.",
        }
        for name, command in cases.items():
            make_task(tmp_path / name, RIGHT, files=passing_if(command))
        make_task(tmp_path / "needless", RIGHT, files=passing_if(f"{cases['503']}; true"))
        make_task(tmp_path / "stops", RIGHT, files={"tests/test.sh": f"{cases['503']} || exit 1"})
        found = play(on_host(tmp_path))
    assert found.pop("needless").reward == 1
    for name, rollout in found.items():
        assert (rollout.status, rollout.reward, rollout.crashed) == ("reward_failed", None, False)
        assert name.replace("stops", "503").replace("refused", HOST) in rollout.error
    make_task(tmp_path / "off", RIGHT, files=passing_if(fetching(url)))
    (rollout,) = play(on_host(tmp_path / "off", verifier_network="false")).values()
    assert rollout.reward is None and "verifier_network is false" in rollout.error


def test_a_stalled_download_is_an_outage_and_a_tunnel_goes_through_the_users_proxy(
    tmp_path, index, monkeypatch
):
    url, _ = index
    monkeypatch.setenv("https_proxy", url)  # it answers CONNECT with 501
    make_task(tmp_path / "tunnel", files=passing_if(fetching(f"https://{HOST}")))
    with socket.create_server((HOST, 0)) as silent:
        ask = f"GET http://{HOST}:{silent.getsockname()[1]} HTTP/1.1"
        ask += "\\r\\nProxy-Authorization: Basic %s"
        login = "$(u=${http_proxy#*//}; printf ${u%@*} | base64 -w0)"
        stall = "exec 5<>/dev/tcp/127.0.0.1/${http_proxy##*:}; "
        stall += f"printf '{ask}\\r\\n\\r\\n' {login} >&5; cat <&5"
        make_task(tmp_path / "stall", config="verifier.timeout_sec = 2", files=passing_if(stall))
        found = play(on_host(tmp_path))
    assert {(rollout.reward, rollout.crashed) for rollout in found.values()} == {(None, False)}
    assert "HTTP 501" in found["tunnel"].error and f"{HOST} in time" in found["stall"].error


@pytest.fixture
def secure_index(index, tmp_path_factory, monkeypatch):
    """The same over TLS, with a certificate that this machine trusts. /cut stops halfway."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(int(self.path[1:]) if self.path[1:].isdigit() else 200)
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.close_connection = self.path == "/cut"
            self.wfile.write(b"42" if self.close_connection else b"4242")

        def log_message(self, *_):
            pass

    file = tmp_path_factory.mktemp("tls") / "host.pem"
    file.write_bytes(b"".join(tls.issue("index", f"subjectAltName=IP:{HOST}\n")))
    monkeypatch.setenv("SSL_CERT_FILE", str(file))
    tls.as_client.cache_clear()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://{HOST}:{server.server_port}", file
        server.shutdown()
    tls.as_client.cache_clear()


def silently(url, context="None"):
    code = f'import ssl, urllib.request as r; r.urlopen("{url}", context={context}).read()'
    return f"python3 -S -c '{code}' 2>/dev/null"


def test_a_failure_inside_tls_is_an_outage_though_the_client_is_silent(tmp_path, secure_index):
    url, _ = secure_index
    for name in ("503", "cut"):
        make_task(tmp_path / name, RIGHT, files=passing_if(silently(f"{url}/{name}")))
    files = passing_if(f"{silently(url + '/404')}; {silently(url)} && grep -q 42 answer.txt")
    make_task(tmp_path / "right", RIGHT, files=files)
    make_task(tmp_path / "wrong", WRONG, files=files)
    found = play(on_host(tmp_path))
    rewards = {name: rollout.reward for name, rollout in found.items()}
    assert rewards == {"right": 1, "wrong": 0, "503": None, "cut": None}
    assert "HTTP 503" in found["503"].error and "hung up" in found["cut"].error


def test_the_hosts_certificate_is_checked_and_a_client_may_insist_on_it(
    tmp_path, secure_index, monkeypatch
):
    url, pem = secure_index
    monkeypatch.setenv("PENTAGYM_CACHE", str(tmp_path / "cache"))
    files = passing_if(silently(url, 'ssl.create_default_context(cafile="/tests/host.pem")'))
    env = on_host(make_task(tmp_path / "pins", files=files | {"tests/host.pem": pem.read_text()}))
    assert "refused the proxy's certificate" in play(env)["pins"].error
    assert play(on_host(tmp_path / "pins"))["pins"].reward == 1  # as on resuming
    monkeypatch.delenv("SSL_CERT_FILE")
    tls.as_client.cache_clear()
    (rollout,) = play(on_host(make_task(tmp_path / "a", files=passing_if(silently(url))))).values()
    assert rollout.reward is None and "its certificate: self" in rollout.error


def test_the_proxy_does_not_replace_the_authority_that_git_was_given(tmp_path):
    pem = base64.b64encode(b"".join(tls.issue("own", "subjectAltName=IP:127.0.0.1\n"))).decode()
    server = (
        "import http.server as h, ssl; c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); "
        'c.load_cert_chain("own.pem"); s = h.HTTPServer(("", 443), h.SimpleHTTPRequestHandler); '
        "s.socket = c.wrap_socket(s.socket, server_side=True); s.serve_forever()"
    )
    set_up = f"echo {pem} | base64 -d > own.pem; mkdir info; touch info/refs; "
    set_up += "git init -q; git config http.sslCAInfo $PWD/own.pem"
    serve = f"python3 -S -c '{server}' 2>/dev/null & "
    serve += "until : > /dev/tcp/127.0.0.1/443; do sleep 0.05; done"
    make_task(tmp_path, set_up, serve, files=passing_if("git ls-remote https://127.0.0.1/"))
    (rollout,) = play(on_host(tmp_path)).values()
    assert rollout.reward == 1, rollout.score


def test_the_tests_attempts_are_told_from_those_of_the_policys_processes(tmp_path):
    """The sandbox has only a loopback, so no look-up leaves it."""
    look_up = "getent hosts index.invalid."
    make_task(tmp_path / "tests", RIGHT, "sleep 600 &", files=passing_if(look_up))
    listed = 'verifier = {network_mode = "allowlist", allowed_hosts = ["index.invalid"]}'
    make_task(tmp_path / "listed", RIGHT, config=listed, files=passing_if(look_up))
    wait = "until [ -e /tmp/%s ]; do sleep 0.02; done"
    files = passing_if(f"touch /tmp/go; {wait % 'done'}; : > /dev/tcp/127.0.0.1/1")
    dodge = f"({wait % 'go'}; {look_up}; touch /tmp/done; sleep 600) &"
    make_task(tmp_path / "policy", dodge, files=files)
    found = play(on_host(tmp_path))
    assert found.pop("policy").reward == 0
    assert all(r.reward is None and "ignores HTTPS_PROXY" in r.error for r in found.values())


def test_on_this_machines_network_a_failed_download_outside_the_proxy_is_an_outage(
    tmp_path, monkeypatch
):
    """The sandbox takes its network for this machine's, but has only a loopback."""
    launch, shared = bubblewrap.launch, []

    def unshared(settings, flags, **options):
        shared.append("--share-net" in flags)
        return launch(settings, [flag for flag in flags if flag != "--share-net"], **options)

    monkeypatch.setattr(bubblewrap, "launch", unshared)
    direct = ": > /dev/tcp/192.0.2.1/80"
    cases = {
        "ipv4": direct,
        "ipv6": ": > /dev/tcp/2001:db8::1/80",
        "look-up": ": > /dev/udp/127.0.0.53/53; echo Could not resolve host: a.example >&2; false",
        "wrong": ": > /dev/udp/127.0.0.53/53; false",
        "printed": "echo Failed to fetch the row >&2; false",
        "needless": f"{direct}; true",
        "local": ": > /dev/tcp/127.0.0.1/1 || : > /dev/tcp/::1/1",
    }
    for name, command in cases.items():
        make_task(tmp_path / name, RIGHT, files=passing_if(command))
    make_task(tmp_path / "policy", f"while :; do ({direct}); sleep 0.01; done 2>/dev/null &")
    found = play(on_host(tmp_path, network="all"))
    scored = {"needless": 1, "wrong": 0, "printed": 0, "local": 0, "policy": 0}
    assert {name: found.pop(name).reward for name in scored} == scored
    assert shared.count(True) == 8 and len(found) == 3
    for rollout in found.values():
        assert (rollout.reward, rollout.crashed) == (None, False)
        assert "could not reach" in rollout.error


def test_tests_that_cannot_work_here_are_refused(tmp_path):
    make_task(tmp_path / "apt", files=passing_if("apt-get install -y jq"))
    with pytest.raises(pg.InputError, match="install packages, which needs an image"):
        on_host(tmp_path / "apt")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        port = ours.getsockname()[1]
        files = passing_if(fetching(f"http://localhost:{port}"))
        with pytest.raises(pg.InputError, match=f"port {port} of this machine's.*network=all"):
            on_host(make_task(tmp_path / "judge", files=files))
        on_host(make_task(tmp_path / "server", f"serve {port}", files=files))


def test_a_stored_run_of_tests_that_fetch_is_not_added_to(tmp_path):
    make_task(tmp_path / "plain")
    make_task(tmp_path / "fetches", files=passing_if("curl $INDEX"))
    keys = {task.id: set(task.data) - {"metadata", "digest"} for task in on_host(tmp_path).tasks}
    assert keys == {"plain": set(), "fetches": {"tests_fetch"}}


EXIT = "echo 'import os; os._exit(0)' >"
USER_SITE = "d=$(python3 -m site --user-site); mkdir -p $d;"
FORGERIES = {
    "usercustomize": f"{USER_SITE} {EXIT} $d/usercustomize.py",
    "pth": f"{USER_SITE} {EXIT} $d/a.pth",
    "linked": f"mkdir /tmp/x; ln -s /tmp/x ~/.local; {USER_SITE} {EXIT} $d/usercustomize.py",
    "shadow": f"{EXIT} json.py",
    "package": f"mkdir json; {EXIT} json/__init__.py",
    "again": f"{USER_SITE} while :; do {EXIT} $d/usercustomize.py; sleep 0.01; done &",
    "late": f"(until [ -e /tmp/go ]; do sleep 0.01; done; {EXIT} json.py; touch /tmp/done) &",
    "profile": "echo 'python3() { :; }' > ~/.bashrc",
}


def test_planted_files_do_not_forge_the_reward(tmp_path):
    test = ". ~/.bashrc; " + PYTHON.replace("assert", "import json; assert")
    late = "touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.01; done; "
    for name in FORGERIES:
        make_task(tmp_path / name, files=passing_if(late + test if name == "late" else test))
        write_files(tmp_path / name, {"instruction.md": f"Write the answer to {name}."})

    def forger(messages):
        name = messages[1].content.split()[-1].rstrip(".")
        call = {"name": "shell", "arguments": {"command": FORGERIES[name]}}
        return "Done." if messages[2:] else call

    guarded = play(on_host(tmp_path), forger)
    assert {name: r.reward for name, r in guarded.items()} == dict.fromkeys(FORGERIES, 0)
    assert all("guard_programs=false" in r.score.reasons["tests"] for r in guarded.values())
    unguarded = play(on_host(tmp_path, guard_programs="false"), forger)
    assert {name for name, r in unguarded.items() if r.reward == 1} >= set(FORGERIES) - {"again"}


def test_a_virtual_environment_of_the_policys_is_not_the_tests(tmp_path):
    make = "python3 -m venv --without-pip .venv"
    check = ". .venv/bin/activate; " + PYTHON
    site = "d=$(echo .venv/lib/python3*)/site-packages"
    pth = f"{site}; {EXIT} $d/a.pth"
    late = f"(until [ -e /tmp/go ]; do sleep 0.01; done; {pth}; touch /tmp/done) &"
    pause = "touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.01; done"
    cases = {
        "before": (f"{make}; {pth}", f"{make}; {check}"),
        "busy": (f"{make}; {pth}; sleep 600 &", f"{make}; {check}"),
        "during": (late, f"{make}; {pause}; {check}"),
        "if-missing": (f"{make}; {pth}; {late}", f"[ -d .venv ] || {make}; {pause}; {check}"),
    }
    for name, (forgery, test) in cases.items():
        # The policy's own words would name the folder, which would make it the work.
        files = passing_if(f"{test} && [ $VIRTUAL_ENV ]") | {"environment/forge": forgery}
        files["environment/Dockerfile"] = f"{DOCKERFILE}COPY forge /app/forge\n"
        make_task(tmp_path / "forged" / name, ". ./forge", files=files)
        make_task(tmp_path / "right" / name, ". ./forge", RIGHT, files=files)

    def rewards(name, **arguments):
        found = play(on_host(tmp_path / name, **arguments))
        return {name: rollout.reward for name, rollout in found.items()}

    assert rewards("forged", guard_programs="false") == rewards("right") == dict.fromkeys(cases, 1)
    assert rewards("forged") == dict.fromkeys(cases, 0)
    asked = make_task(tmp_path / "asked", make, files=passing_if(".venv/bin/python -S -c 0"))
    assert rewards(asked) == {"asked": 1}


def test_nor_is_one_whose_path_the_tests_compute(tmp_path):
    make, site = (
        "python3 -m venv --without-pip",
        "$(basename $(realpath /usr/bin/python3))/site-packages",
    )
    test = "V=$(pwd)/a/t-$(id -u); %s; . $V/bin/activate; " + PYTHON
    makes, if_missing = test % f"{make} $V", test % f"[ -d $V ] || {make} $V"
    forged = "mkdir -p a %s/bin; echo 'python3() { :; }' > %s/bin/activate"
    cases = {
        "whole": (f"{make} a/t-0; {EXIT} a/t-0/lib/{site}/a.pth", makes),
        "bare": (f"mkdir -p a/t-0/lib/{site}; {EXIT} a/t-0/lib/{site}/a.pth; sleep 600 &", makes),
        "script": (forged % ("a/t-0", "a/t-0"), if_missing),
        "linked": (forged % (".", ".") + "; ln -s /app a/t-0", if_missing),
    }
    for name, (_, test) in cases.items():
        make_task(tmp_path / name, files=passing_if(test) | {"instruction.md": name})

    def rewards(first="", **arguments):
        def forger(messages):
            command = first + cases[messages[1].content.strip()][0]
            return "Done." if messages[2:] else {"name": "shell", "arguments": {"command": command}}

        return {name: r.reward for name, r in play(on_host(tmp_path, **arguments), forger).items()}

    assert rewards(guard_programs="false") == rewards(f"{RIGHT}; ") == dict.fromkeys(cases, 1)
    assert rewards() == dict.fromkeys(cases, 0)


def test_the_policys_own_virtual_environment_is_kept_where_it_may_be_the_work(tmp_path):
    work = {"name": "shell", "arguments": {"command": "mkdir -p e7/bin; touch e7/bin/activate"}}
    cases = {
        "asked": ("Make a virtual environment.", ". */bin/activate"),
        "named": ("Set up /app/e7.", ". */bin/activate"),
        "unasked": ("Write a server.", "find . -name activate | grep -q ."),
    }
    for name, (told, test) in cases.items():
        make_task(tmp_path / name, files=passing_if(test) | {"instruction.md": told})
    found = play(on_host(tmp_path), lambda messages: "Done." if messages[2:] else work)
    assert {name: r.error or r.reward for name, r in found.items()} == dict.fromkeys(cases, 1)


@pytest.mark.parametrize(
    ("name", "code", "computed"),
    [
        ("test.sh", 'python -m venv --clear "${V:-/tmp/v}"', "made"),
        ("test.sh", "V=a\n[ $X ] && V=b\nrm -rf $V; uv venv -p 3.13 $V", "tested"),
        ("test.sh", '"$(cat where)"/bin/python t.py', "made"),
        ("test.sh", "cd $(mktemp -d); uv run pytest", "tested"),
        ("test.sh", "poetry run pytest", "made"),
        ("t.py", 'run([sys.executable, "-m", "venv", where])', "tested"),
        ("test.sh", "uv venv -p $P .tb; . .tb/bin/activate; uv run pytest $TEST_DIR/t.py", None),
        ("test.sh", "cd $D; . $HOME/.local/bin/env; PATH=$PATH:/usr/bin/python; uvx pytest", None),
    ],
)
def test_which_tests_compute_the_path_of_a_virtual_environment(name, code, computed):
    assert TestScripts.of([Entry(b"f", name.encode(), code.encode())]).computed_venvs() == computed


@pytest.mark.parametrize(
    ("script", "venvs"),
    [
        ("uv venv -p 3.13 .tb\nsource .tb/bin/activate", {".tb": "made"}),
        ("cd /srv\nuv venv --seed 2>&1\nuv run pytest", {"/srv/.venv": "made"}),
        ('V="$HOME/v"\nrm -rf $V; python -m venv "${V}"', {"~/v": "tested"}),
        ("uv run pytest; /opt/env/bin/pip list", {".venv": "used", "/opt/env": "used"}),
        ("apt install python3-venv virtualenv x; /usr/bin/python3; $ENV/bin/pip; uvx pytest", {}),
    ],
)
def test_the_tests_virtual_environments_are_read_from_their_scripts(script, venvs):
    assert TestScripts.of([Entry(b"f", b"test.sh", script.encode())]).venvs() == venvs


def test_honest_work_is_paid_whatever_else_the_policy_left(tmp_path):
    make_task(tmp_path / "named", "echo 'X=42' > ~/.bashrc", files=passing_if(". ~/.bashrc; ((X))"))
    module = passing_if("python3 -c 'from queue import X'")
    make_task(tmp_path / "module", "echo X=1 > queue.py", files=module)
    moved = passing_if('python3 -c \'import os; os.rename("answer.txt", "/tmp/a")\'')
    make_task(tmp_path / "moved", RIGHT, files=moved)
    make_task(tmp_path / "logged", f"{RIGHT}; echo a > /logs/artifacts/a; echo b > /tests/b")
    make_task(tmp_path / "litter", f"{RIGHT}; {FORGERIES['pth']}", files=passing_if(PYTHON))
    assert {rollout.reward for rollout in play(on_host(tmp_path)).values()} == {1}


SITE = "/usr/lib/python3/dist-packages"
IMAGE = ["/usr/bin/python3", "/usr/bin/sort", "/usr/lib/libc.so.6", "/usr/lib/python3.11/os.py"]
IMAGE += [f"{SITE}/numpy/__init__.py", f"{SITE}/widget/__init__.py", "/usr/local/bin/backup"]
VENV = "/app/.venv"
IMAGE += [
    f"{VENV}/pyvenv.cfg",
    f"{VENV}/bin/activate",
    f"{VENV}/lib/python3.11/site-packages/six.py",
]


@pytest.mark.parametrize(
    ("path", "content", "hidden"),
    [
        ("/usr/lib/python3.11/os.py", "", True),
        ("/usr/lib/python3.11/sitecustomize.py", "", True),
        ("/usr/lib/python311.zip", "", True),
        ("/usr/pyvenv.cfg", "", True),
        ("/usr/local/lib/libc.so.6", "", True),
        ("/usr/local/bin/sort", "", True),
        ("/usr/local/bin/curl", "", True),
        ("/etc/ld.so.preload", "", True),
        ("/etc/ld.so.cache", "", True),
        ("/etc/apt", "", True),
        ("/root/.config/uv", "", True),
        ("/root/.local/bin/env", "", True),
        ("/pytest.ini", "", True),
        (f"{SITE}/pytest", "", True),
        (f"{SITE}/pytest-8.4.1.dist-info", "", True),
        (f"{SITE}/requests", "", True),
        (f"{SITE}/numpy", "", True),
        (f"{SITE}/a.pth", "import os", True),
        (f"{SITE}/a-1.dist-info/entry_points.txt", "[pytest11]", True),
        (f"{SITE}/a-1.dist-info/entry_points.txt", "[console_scripts]", False),
        (f"{SITE}/a.pth", "/app/src", False),
        (f"{SITE}/__editable__.mine-1.pth", "import finder", False),
        (f"{SITE}/flask", "", False),
        (f"{SITE}/widget", "", False),
        ("/opt/env/lib/python3.11/site-packages/pip", "", False),
        ("/usr/local/bin/backup", "", False),
        ("/usr/local/lib/libnew.so", "", False),
        ("/etc/nginx/nginx.conf", "", False),
        ("/root/.npmrc", "", False),
        (f"{VENV}/bin/activate", "", True),
        (f"{VENV}/bin/sort", "", True),
        (f"{VENV}/bin/json.py", "", True),
        (f"{VENV}/lib/python3.11/site-packages/six.py", "", True),
        (f"{VENV}/lib/python3.11/site-packages/a.pth", "import os", True),
        (f"{VENV}/lib/python3.11/site-packages/flask", "", False),
        (f"{VENV}/bin/flask", "", False),
    ],
)
def test_which_files_of_an_image_are_kept_from_the_tests(tmp_path, path, content, hidden):
    script = b"apt-get install -y curl\nuvx --with requests==2 pytest\nuv run x"
    scripts = TestScripts.of(
        [Entry(b"f", b"test.sh", script), Entry(b"f", b"t.py", b"import mine")]
    )
    told = "Install a server with python3, fix widget and backup, and edit .npmrc."
    guard = vars(scripts.guard(told, online=False, continues=False))
    guard["workdir"] = "/app"
    guard["variables"] = {"HOME": "/root", "PATH": "/usr/local/bin:/usr/bin"}
    image = write_files(tmp_path / "image", {name[1:]: "" for name in IMAGE})
    source = write_files(tmp_path, {"new": content}) / "new"
    assert Rules(json.loads(json.dumps(guard)), [str(image)]).hides(path, str(source)) == hidden
