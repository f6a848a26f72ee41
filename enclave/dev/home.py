"""The development broker's folder, and its list of the bundles that were built for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from attest.base.files import locked_folder, read_limited, replacing
from attest.identity import BrokerIdentity
from enclave.base.home import make_private
from enclave.config import BundleConfig

_MAX_CONFIG_BYTES = 4 * 1024 * 1024


class DevelopmentHome:
    """The folder `dev` under ENCLAVE_HOME."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "dev"
        self.broker = self._folder / "broker"
        self.running = self._folder / "running"  # see enclave.dev.approvals
        # Nothing trusts this key. It is kept so that the same inputs give the same bundle.
        self.signing_key = self._folder / "signing-key.pem"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, because several first runs may start at once."""
        make_private(self._folder.parent)
        with locked_folder(make_private(self._folder)):
            yield

    def identity(self) -> BrokerIdentity:
        """The broker's identity. The first call makes the broker."""
        with self.locked():
            if not (self.broker / "identity.json").exists():
                from enclave.host.simulation import init_simulated_broker

                return init_simulated_broker(self.broker)
            return BrokerIdentity.load(self.broker / "identity.json")

    def remember(self, measurement: str, config: BundleConfig) -> None:
        folder = make_private(self._folder / "built" / config.agent.name)
        with replacing(folder / measurement, durable=False) as file:
            file.write(msgspec.json.encode(config))

    def remember_boot(self, measurement: str, boot: Mapping[str, str]) -> None:
        """Keep the digests of the image that a bundle was last allowed in, for its receipts."""
        with replacing(make_private(self._folder / "boots") / measurement, durable=False) as file:
            file.write(msgspec.json.encode(boot))

    def recall_boot(self, measurement: str) -> dict[str, str]:
        if not (record := self._folder / "boots" / measurement).is_file():
            return {}
        text = read_limited(record, _MAX_CONFIG_BYTES, "a record of an image")
        return msgspec.json.decode(text, type=dict[str, str])

    def recall(self, agent: str, measurement: str) -> tuple[str, BundleConfig] | None:
        """That build or, failing it, the agent's latest: a refusal can then show both values."""
        folder = self._folder / "built" / agent
        record: Path | None = folder / measurement
        if not (folder / measurement).exists():
            record = max(folder.glob("[!.]*"), key=lambda path: path.stat().st_mtime, default=None)
        if record is None:
            return None
        text = read_limited(record, _MAX_CONFIG_BYTES, "a record of a build")
        return record.name, msgspec.json.decode(text, type=BundleConfig)
