"""One of a checkpoint's two tables: which of the host's packs holds each record."""

from collections.abc import Iterable, Iterator

from enclave.contract.sealed import checkpoint
from enclave.contract.sealed.checkpoint import PACK_BYTES, PackRef, Record, record_size
from enclave.guest.sealed.state.host import Host

_SMALL_BYTES = PACK_BYTES // 4
_MAX_SMALL_PACKS = 16


class _Pack:
    def __init__(self, name: str, key: bytes, dead: int = 0) -> None:
        self.name, self.key, self.dead = name, key, dead
        self.size = self.live = 0  # bytes

    def ref(self) -> PackRef:
        return PackRef(self.name, self.key, self.dead)


class Table:
    """It holds one pack's worth of records at most. If a call fails, no record is lost."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._packs: dict[_Pack, None] = {}  # an ordered set
        self._places: dict[bytes, tuple[_Pack, int, int]] = {}  # with the record's slot and size
        self._unsent: dict[bytes, bytes] = {}
        self._unsent_bytes = 0

    def load(self, packs: Iterable[PackRef]) -> Iterator[Record]:
        """Take up a checkpoint's packs, and yield their live records."""
        for ref in packs:
            pack = _Pack(*ref)
            self._packs[pack] = None
            for slot, (record, is_live) in enumerate(self._records(pack)):
                if is_live:
                    self._place(pack, slot, *record)
                    yield record
                else:
                    pack.size += record_size(*record)

    def put(self, key: bytes, value: bytes) -> None:
        if self._unsent_bytes >= PACK_BYTES:
            self._send()
        self.delete(key)
        self._unsent[key] = value
        self._unsent_bytes += record_size(key, value)

    def delete(self, key: bytes) -> None:
        if key in self._unsent:
            self._unsent_bytes -= record_size(key, self._unsent.pop(key))
        elif key in self._places:
            pack, slot, size = self._places.pop(key)
            pack.dead |= 1 << slot
            pack.live -= size
            if not pack.live:
                del self._packs[pack]

    def stored(self) -> list[PackRef]:
        """Have the host store every record, and return the packs that hold them."""
        for pack in self._wasteful():
            for record, is_live in self._records(pack):
                if is_live:
                    self.put(*record)
        self._send()
        return [pack.ref() for pack in self._packs]

    def _wasteful(self) -> list[_Pack]:
        """Packs to write again. Each costs less than the changes that made it so."""
        sparse = [pack for pack in self._packs if 2 * pack.live < pack.size]
        small = [pack for pack in self._packs if pack.size < _SMALL_BYTES and pack not in sparse]
        if len(small) <= _MAX_SMALL_PACKS:
            return sparse
        return sparse + sorted(small, key=lambda pack: pack.live)[: _MAX_SMALL_PACKS // 2]

    def _records(self, pack: _Pack) -> Iterator[tuple[Record, bool]]:
        return checkpoint.open_pack(pack.ref(), self._host.fetch("pack", pack.name))

    def _send(self) -> None:
        if not self._unsent:
            return
        key, sealed = checkpoint.seal_pack(self._unsent.items())
        pack = _Pack(self._host.store("pack", sealed), key)
        self._packs[pack] = None
        records, self._unsent, self._unsent_bytes = self._unsent, {}, 0
        for slot, record in enumerate(records.items()):
            self._place(pack, slot, *record)

    def _place(self, pack: _Pack, slot: int, key: bytes, value: bytes) -> None:
        size = record_size(key, value)
        pack.size += size
        pack.live += size
        self.delete(key)
        self._places[key] = pack, slot, size
