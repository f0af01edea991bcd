"""Mutual TLS with one shared key, since Dask's ports execute any code that they receive."""

import ssl
from contextlib import suppress
from datetime import datetime
from functools import partialmethod
from typing import Any, override

import dask.config
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security

from service.settings import Settings, SetupError

_DASK_CA_FILE_KEY = "distributed.comm.tls.ca-file"


class _IsolatedSocket(ssl.SSLSocket):
    """A TLS socket whose errors don't affect the thread's other sockets.

    With OpenSSL 3.4 or later, CPython leaves a failed system call in the thread's error queue, and
    reports it again for the next socket that would block (python/cpython#148594).
    """

    def _call(self, name: str, *args: Any) -> Any:
        try:
            return getattr(super(), name)(*args)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):  # which has cleared the queue
                with suppress(ssl.SSLError):  # so does this failure, and it changes nothing
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
            raise

    read = partialmethod(_call, "read")
    send = partialmethod(_call, "send")
    do_handshake = partialmethod(_call, "do_handshake")


class _IsolatedSecurity(Security):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]

    @override
    def _get_tls_context(self, *args: Any) -> ssl.SSLContext | None:
        context: ssl.SSLContext | None = super()._get_tls_context(*args)  # type: ignore[no-untyped-call]
        if context:
            context.sslsocket_class = _IsolatedSocket
        return context


def generate_cluster_key() -> str:
    """Return a private key and a self-signed certificate as PEM. Dask's own expire in a year."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tmdiag cluster")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(2020, 1, 1),
        not_valid_after=datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (secret + certificate.public_bytes(pem)).decode()


def create_mutual_tls(pem: str) -> Security:
    """Use the key and certificate in `pem` for every role, and trust only that certificate."""
    roles = ("client", "scheduler", "worker")
    identities = {f"tls_{role}_{part}": pem for role in roles for part in ("cert", "key")}
    certificate = pem[pem.index("-----BEGIN CERTIFICATE") :]
    return _IsolatedSecurity(require_encryption=True, tls_ca_file=certificate, **identities)


def check_cluster_security(settings: Settings) -> None:
    """Raise SetupError unless connections to `settings.scheduler` are authenticated."""
    uses_tls = str(settings.scheduler).startswith("tls://")
    if settings.cluster_key_file:
        if not uses_tls:
            raise SetupError(
                f"the scheduler's address is {settings.scheduler}, "
                "but with TMDIAG_CLUSTER_KEY_FILE it must start with tls://"
            )
    elif settings.require_cluster_key and not (uses_tls and dask.config.get(_DASK_CA_FILE_KEY)):
        raise SetupError(
            "Dask's ports run any code that they receive, so set TMDIAG_CLUSTER_KEY_FILE and use a "
            "tls:// address. On a trusted network, TMDIAG_REQUIRE_CLUSTER_KEY=false allows "
            "plain TCP"
        )


def load_security(settings: Settings) -> Security:
    """Load the TLS settings from the cluster's key file, or else from Dask's configuration."""
    path = settings.cluster_key_file
    if path is None:
        return _IsolatedSecurity()
    try:
        return create_mutual_tls(path.read_text())
    except ValueError:
        raise SetupError(f"{path} (TMDIAG_CLUSTER_KEY_FILE) contains no certificate") from None
