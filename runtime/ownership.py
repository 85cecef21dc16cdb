"""Who may write. An owner raises an epoch, and every batch of its own expects that epoch."""

from collections.abc import Collection

from repertory.codecs import layout
from repertory.codecs.addresses import SHARDS
from repertory.codecs.envelope import seal
from repertory.codecs.errors import OwnershipError
from repertory.codecs.layout import WHOLE_STORE_EPOCH, Epoch, Format
from repertory.runtime.reader import Reader
from repertory.runtime.stores.base import Batch, Store

Fence = tuple[tuple[bytes, int], ...]


class Ownership:
    """Of the whole store or, on a host of a cluster, of some shards. Every method but `fence` blocks."""

    def __init__(self, store: Store, shards: Collection[int] | None) -> None:
        self._store = store
        self.whole = shards is None
        self.shards = frozenset(range(SHARDS) if shards is None else shards)
        # Otherwise the last owner may be frozen or cut off, and still carry out a call.
        self.predecessor_is_dead = self.whole and store.claim_ends_with_process
        self._fences: dict[int, Fence] = {}

    def take(self, token: str, succeeds: Fence = ()) -> None:
        """With `succeeds`, only if those epochs still stand."""
        store = self._store
        if self.whole:
            store.claim()
        Reader(store).check_format()
        # Either sort of owner raises the other's epochs too, so that each fences the other out.
        epoch = seal(Epoch(token), {})
        keys = {shard: layout.epoch_key(shard) for shard in self.shards}
        records: dict[bytes, bytes | None] = dict.fromkeys([WHOLE_STORE_EPOCH, *keys.values()], epoch)
        store.commit([Batch(succeeds, records={**records, layout.FORMAT_KEY: seal(Format(), {})})])
        ours = {row.key: row.revision for row in store.scan(WHOLE_STORE_EPOCH[:1]) if row.value == epoch}
        for shard, key in keys.items():
            key = WHOLE_STORE_EPOCH if self.whole else key
            if key not in ours:
                raise OwnershipError("another process took the store while this one was opening it")
            self._fences[shard] = ((key, ours[key]),)

    def fence(self, shard: int) -> Fence:
        return self._fences[shard]

    def check(self, fence: Fence) -> None:
        for key, revision in fence:
            row = self._store.get(key)
            if row is None or row.revision != revision:
                raise OwnershipError("another process has taken over the store")
