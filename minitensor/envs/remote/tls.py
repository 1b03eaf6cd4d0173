"""TLS contexts for the server and the client, and messages that explain the usual mistakes."""

from __future__ import annotations

import os
import ssl
from pathlib import Path
from typing import NoReturn

CA_FILE_VARIABLE = "MINITENSOR_CA_FILE"
HANDSHAKE_RECORD = b"\x16"  # the first byte that a TLS client sends

# OpenSSL's codes for why a certificate failed verification.
_NOT_YET_VALID = 9
_EXPIRED = 10
_HOST_NAME_MISMATCH = 62
_IP_ADDRESS_MISMATCH = 64


def _readable_file(path: str | os.PathLike[str], role: str) -> Path:
    """The ssl module's own errors do not say which file it could not read."""
    file = Path(path).expanduser()
    try:
        file.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot read the {role} {os.fspath(path)!r}: {error.strerror}") from None
    return file


def server_context(certificate: str, key: str | None) -> ssl.SSLContext:
    """Without `key`, the private key must be in the certificate's file."""
    certificate_file = _readable_file(certificate, "certificate")
    key_file = certificate_file if key is None else _readable_file(key, "key")

    def refuse_passphrase() -> NoReturn:
        raise ValueError(f"the key in {key_file} has a passphrase: `openssl pkey` writes a copy without one")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate_file, key_file, password=refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ValueError(f"the key {key_file} does not match the certificate {certificate}") from None
        raise ValueError(
            f"cannot load a certificate from {certificate} and a private key from {key_file} ({error}). "
            "--cert and --key each take a PEM file"
        ) from None
    return context


def client_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Trusts the certificates in `ca_file`, or else in MINITENSOR_CA_FILE, or else the system's."""
    ca_file = ca_file or os.environ.get(CA_FILE_VARIABLE, "").strip()
    if not ca_file:
        return ssl.create_default_context()
    try:
        return ssl.create_default_context(cafile=_readable_file(ca_file, "file of trusted certificates"))
    except ssl.SSLError as error:
        raise ValueError(f"{ca_file} must hold the PEM certificates to trust ({error})") from None


def explain_rejection(error: ssl.SSLCertVerificationError, host: str) -> str:
    """Why the client did not accept a server's certificate, and what to do."""
    if error.verify_code in (_HOST_NAME_MISMATCH, _IP_ADDRESS_MISMATCH):
        return f"its certificate is not for the host name {host!r}. Use a name in its subjectAltName"
    if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
        return f"its {error.verify_message}. Check this machine's clock, or give the server a new one"
    return (
        f"its certificate is not trusted ({error.verify_message}). To trust your own, set {CA_FILE_VARIABLE} "
        "to a copy of it, or of the certificate that signed it"
    )
