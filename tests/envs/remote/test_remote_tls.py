"""`minitensor serve --cert` and wss:// addresses. Every server here is our own, on loopback."""

import contextlib
import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest
from websockets.sync.client import connect

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.envs.remote import wire
from minitensor.envs.remote.channel import VERSION
from tests.conftest import needs
from tests.envs.remote.test_remote import POINT, TOKEN, serving, works
from tests.runs import BRIEF, timeless

ELLIPTIC = "-newkey ec -pkeyopt ec_paramgen_curve:P-256"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder of certificates (NAME.crt) and keys (NAME.key). All are for the IP address 127.0.0.1 alone."""
    needs(shutil.which("openssl"), "the openssl command")
    folder = tmp_path_factory.mktemp("certificates")

    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)

    for name, key in (("own", ELLIPTIC), ("other", ELLIPTIC), ("rsa", "-newkey rsa:2048")):
        subject = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        openssl(f"req -x509 {key} -nodes -keyout {name}.key -out {name}.crt {subject}")
    openssl("pkey -in own.key -aes128 -passout pass:secret -out locked.key")
    (folder / "both.pem").write_text((folder / "own.key").read_text() + (folder / "own.crt").read_text())
    return folder


@pytest.fixture(autouse=True)
def trusting_our_certificate(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINITENSOR_TOKEN", TOKEN)
    monkeypatch.setenv("MINITENSOR_CA_FILE", str(files / "own.crt"))


def serving_tls(files, name="own", port=0):
    flags = f"--cert={files / name}.crt", f"--key={files / name}.key"
    return serving(POINT, *flags, port=port, MINITENSOR_TOKEN=TOKEN)


@pytest.fixture(scope="module")
def server(files):
    with serving_tls(files) as process:
        yield process


@pytest.mark.parametrize("settings", [{}, {"envs": 4, "workers": 2, "policy_lag": True}])
def test_training_gives_the_same_bits_as_locally(server, settings):
    assert server.address == f"wss://127.0.0.1:{server.port}/{POINT}"
    remote = rl.train(server.address, **BRIEF | settings)
    local = rl.train(POINT, **BRIEF | settings)
    np.testing.assert_equal(timeless(remote.folder)[::2], timeless(local.folder)[::2])
    assert main(["eval", str(remote.folder), "--env", server.address, "--episodes=1"]) == 0


def test_messages_may_be_longer_than_a_tls_record(server):
    goals = np.random.default_rng(0).random((100_000, 2), np.float32)
    with mt.RemoteEnv(server.address) as env:
        whole = env.compute_reward(goals, goals[::-1], {})
        assert whole.shape == (100_000,)
        np.testing.assert_array_equal(whole[:5], env.compute_reward(goals[:5], goals[:-6:-1], {}))


def test_another_websocket_client_can_connect(server, files):
    context = ssl.create_default_context(cafile=files / "own.crt")
    headers = {"Authorization": f"Bearer {TOKEN.encode().hex()}"}
    options = {"subprotocols": [VERSION], "additional_headers": headers, "proxy": None}
    with connect(server.address, ssl=context, **options) as client:
        assert wire.unpacked(client.recv())[1]["env"]["id"] == "Point"


def test_the_token_is_still_needed(server):
    with pytest.raises(ConnectionError, match=r"401.*the token is missing"):
        mt.RemoteEnv(server.address, token="")


def test_only_a_trusted_certificate_is_accepted(server, files, monkeypatch):
    with pytest.raises(ConnectionError, match="certificate is not trusted"):
        mt.RemoteEnv(server.address, ca_file=files / "other.crt")
    monkeypatch.delenv("MINITENSOR_CA_FILE")
    with pytest.raises(ConnectionError, match=r"certificate is not trusted.*set MINITENSOR_CA_FILE"):
        mt.RemoteEnv(server.address)
    assert works(server.address, ca_file=files / "own.crt")


def test_the_host_name_must_be_the_certificates(server):
    with pytest.raises(ConnectionError, match="not for the host name 'localhost'"):
        mt.RemoteEnv(f"wss://localhost:{server.port}")


def test_a_bad_file_of_trusted_certificates_is_named(server, files):
    with pytest.raises(ValueError, match=r"cannot read .*absent\.crt"):
        mt.RemoteEnv(server.address, ca_file="absent.crt")
    with pytest.raises(ValueError, match=r"own\.key must hold the PEM certificates"):
        mt.RemoteEnv(server.address, ca_file=files / "own.key")
    with pytest.raises(ValueError, match="ca_file needs a wss:// address"):
        mt.RemoteEnv(server.place, ca_file=files / "own.crt")
    with pytest.raises(ValueError, match=r"env\.ca_file goes in MINITENSOR_CA_FILE"):
        rl.train(server.address, **{"env.ca_file": "own.crt"})


def test_the_wrong_scheme_is_told_the_right_one(server):
    with pytest.raises(ConnectionError, match="speaks TLS: begin the address with wss://"):
        mt.RemoteEnv(f"ws://{server.place}")
    with serving(POINT) as plain:
        with pytest.raises(ConnectionError, match="without --cert, its address begins with ws://"):
            mt.RemoteEnv(f"wss://{plain.place}")
        assert works(plain.address)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cert=own.crt --key=other.key", "the key other.key does not match the certificate own.crt"),
        ("--cert=own.crt --key=rsa.key", "the key rsa.key does not match the certificate own.crt"),
        ("--cert=own.crt --key=locked.key", "locked.key has a passphrase"),
        ("--cert=own.key --key=own.crt", "cannot load a certificate from own.key"),
        ("--cert=own.crt", "a private key from own.crt"),
        ("--cert=own.crt --key=absent.key", "cannot read the key 'absent.key'"),
        ("--cert=", "cannot read the certificate ''"),
        ("--key=own.key", "--key needs --cert"),
    ],
)
def test_bad_certificates_and_keys_stop_the_server_from_starting(files, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it must not listen"))
    assert main(["serve", POINT, *flags.split()]) == 1
    assert message in capsys.readouterr().err


def client_hello():
    outgoing = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="127.0.0.1")
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


def test_clients_that_stall_in_the_handshake_block_no_other(server, files):
    address = "127.0.0.1", server.port
    hello = client_hello()
    context = ssl.create_default_context(cafile=files / "own.crt")
    with contextlib.ExitStack() as stack:
        stalled = []
        for content in (b"", hello[:1], hello[:50], hello, hello[:5] + bytes(len(hello))):
            for _ in range(30):  # in all, more handshakes than the server keeps
                stalled.append(stack.enter_context(socket.create_connection(address, timeout=60)))
                stalled[-1].sendall(content)
        encrypted = context.wrap_socket(socket.create_connection(address, 60), server_hostname="127.0.0.1")
        stack.enter_context(encrypted).sendall(b"GET / HT")
        assert works(server.address)


@pytest.mark.filterwarnings("ignore:lost ")
def test_reconnecting_checks_the_certificate_again(files):
    with serving_tls(files) as first:
        env = mt.RemoteEnv(first.address)
        start, _ = env.reset(seed=0)
    with serving(POINT, f"--cert={files / 'both.pem'}", port=first.port):
        np.testing.assert_equal(env.reset(seed=0)[0], start)
    with serving_tls(files, "other", first.port), pytest.raises(ConnectionError, match="not trusted"):
        env.reset()
