"""What is refused before any Ray is started or joined."""

import socket
import sys
import threading

import pytest

import pentagym as pg

pytest.importorskip("ray")


def evaluate(out, reward=lambda rollout: 1, model=None, ray=True):
    env = pg.Environment([{"prompt": "Go."}], reward=reward)
    return pg.evaluate(env, model or pg.ScriptedModel("ok"), out=out, ray=ray)


def test_what_cannot_be_pickled(tmp_path):
    lock = threading.Lock()
    with pytest.raises(pg.InputError, match=r"cannot be sent to Ray's workers .*_thread\.lock"):
        evaluate(tmp_path, lambda rollout: lock.locked())


def test_a_local_model(tmp_path):
    # The real class would cost the import of torch.
    local = type("LocalModel", (pg.ScriptedModel,), {"__module__": "pentagym.models.local.model"})
    with pytest.raises(pg.InputError, match=r"local model .* --base-url"):
        evaluate(tmp_path, model=local("ok"))


def test_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(pg.InputError, match=r"needs ray, .* 'pentagym\[ray\]'"):
        evaluate(tmp_path)


def test_a_cluster_that_is_not_there(tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(pg.InputError, match=r"Cannot reach a Ray cluster at 127\.0\.0\.1"):
            evaluate(tmp_path, ray=f"127.0.0.1:{held.getsockname()[1]}")


@pytest.mark.parametrize("address", ["head", "head:port", "ray://head:10001"])
def test_a_malformed_address(tmp_path, address):
    with pytest.raises(pg.InputError, match="HOST:PORT"):
        evaluate(tmp_path, ray=address)
