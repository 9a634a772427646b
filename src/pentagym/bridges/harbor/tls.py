"""Certificates with which the tests' proxy reads the status of replies that come over TLS.

The authority is made for this process, and only the tests trust it. The proxy checks each host's
real certificate in their place.
"""

import hashlib
import ipaddress
import re
import ssl
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from secrets import token_hex

from pentagym.sandbox.inside.rooted import SETTINGS
from pentagym.sandbox.inside.trees import FILE
from pentagym.sandbox.rooted import Entry
from pentagym.system import process
from pentagym.system.install import cache_folder

SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")

_BUNDLE, _APT, _WGET = "ca.pem", "apt.conf", "wgetrc"
# Not CURL_CA_BUNDLE: curl reads SSL_CERT_FILE too, and `requests` would take it for its own.
BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"),
    *("GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY"),
)
VARIABLES = dict.fromkeys(BUNDLE_VARIABLES, f"{SETTINGS}/{_BUNDLE}")
VARIABLES |= {"APT_CONFIG": f"{SETTINGS}/{_APT}", "SYSTEM_WGETRC": f"{SETTINGS}/{_WGET}"}
OWN_SETTINGS = {
    "REQUESTS_CA_BUNDLE": (r"\.verify\s*=", ()),
    "GIT_SSL_CAINFO": (
        "(?i)sslcainfo",
        ("/etc/gitconfig", "~/.gitconfig", "~/.config/git/config", ".git/config"),
    ),
    "PIP_CERT": (r"(?m)^cert\s*=|global\.cert", ("/etc/pip.conf", "~/.config/pip/pip.conf")),
    "CARGO_HTTP_CAINFO": (r"\bcainfo\s*=", ("~/.cargo/config.toml", ".cargo/config.toml")),
    "CONDA_SSL_VERIFY": (r"\bssl_verify\b", ("~/.condarc",)),
}
"""The variables that would override a client's own setting: how that looks, and its files."""

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")
_DAYS = "365"
_OF_AUTHORITY = "basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign\n"
_OF_HOST = "basicConstraints=CA:FALSE\nextendedKeyUsage=serverAuth\nauthorityKeyIdentifier=keyid\n"
_making = threading.Lock()


def trust_files(bundles: Iterable[bytes]) -> list[Entry]:
    """For `SETTINGS`: the authority, the sandbox's own `bundles`, and this machine's. Blocks."""
    ours = ssl.get_default_verify_paths().cafile
    everything = [_authority()[1], *bundles, Path(ours).read_bytes() if ours else b""]
    found = dict.fromkeys(_CERTIFICATE.findall(b"\n".join(everything)))
    files = {
        _BUNDLE: b"\n".join([*found, b""]),
        _APT: f'Acquire::https::CAInfo "{SETTINGS}/{_BUNDLE}";\n'.encode(),
        _WGET: f"ca_certificate={SETTINGS}/{_BUNDLE}\n".encode(),
    }
    return [Entry(FILE, name.encode(), content) for name, content in files.items()]


def refused_hosts(task: Path) -> set[str]:
    """Those whose clients, in the task's tests, have refused our certificate. Blocks."""
    with suppress(OSError):
        return set(_refusals(task).read_text().split())
    return set()


def note_refused(task: Path, hosts: Iterable[str]) -> None:
    """On disk, or a resumed run would meet the same outage. Blocks."""
    with suppress(OSError):
        _refusals(task).parent.mkdir(parents=True, exist_ok=True)
        with _refusals(task).open("a") as file:
            file.writelines(f"{host}\n" for host in hosts)


def _refusals(task: Path) -> Path:
    return cache_folder() / "harbor-tls" / hashlib.sha256(bytes(task.resolve())).hexdigest()[:16]


@cache
def as_client() -> ssl.SSLContext:
    """Blocks."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # no stricter than curl
    return context


@cache
def as_host(host: str) -> ssl.SSLContext:
    """For a host whose real certificate has been checked, so its name is a plain one. Blocks."""
    try:
        name = f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        name = f"DNS:{host}"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(issue("host", f"{_OF_HOST}subjectAltName={name}\n", _authority())))
        file.flush()
        context.load_cert_chain(file.name)
    return context


def _authority() -> tuple[bytes, bytes]:
    with _making:
        return _new_authority()


@cache
def _new_authority() -> tuple[bytes, bytes]:
    return issue(f"Pentagym proxy {token_hex(4)}", _OF_AUTHORITY)


def issue(
    name: str, extensions: str, issuer: tuple[bytes, bytes] | None = None
) -> tuple[bytes, bytes]:
    """A new key and its certificate, which signs itself if there is no issuer."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "extensions").write_text(f"subjectKeyIdentifier=hash\n{extensions}")
        Path(folder, "issuer").write_bytes(b"".join(issuer or ()))
        ask = "openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
        request = process.run([*ask.split(), "-subj", f"/CN={name}"], folder=folder)
        sign = f"openssl x509 -req -extfile extensions -days {_DAYS} -set_serial 0x{token_hex(8)} "
        sign += "-CA issuer" if issuer else "-signkey key"
        certificate = process.run(sign.split(), stdin=request, folder=folder)
        return Path(folder, "key").read_bytes(), certificate
