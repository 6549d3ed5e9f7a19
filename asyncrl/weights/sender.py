"""One learner stage's side: hold versions in host memory, and hand out buckets on request.

Replicas pull, so the learner never waits for one, and a slow one skips to the newest version.
"""

import threading

import xxhash

from asyncrl.wire.messages import Bucket, FetchBucket, Gone
from asyncrl.wire.sockets import Listener

BUCKET_BYTES = 16 * 2**20


class WeightSender:
    def __init__(self, key: bytes, ip: str) -> None:
        self.bytes_sent = 0
        self._versions: dict[int, list[bytes]] = {}  # replaced, never changed: a thread reads it
        self._kept: set[int] = set()
        self._listener = Listener(key, ip)
        self.address = self._listener.address
        self.refused = self._listener.refused
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="weight-sender", daemon=True)
        self._thread.start()

    def offer(self, version: int, buckets: list[bytes], keep: bool) -> None:
        """Replace the newest version. With `keep`, this one stays until it is released."""
        if keep:
            self._kept.add(version)
        self._hold(self._versions | {version: buckets})

    def held(self, version: int) -> list[bytes]:
        return self._versions[version]

    def release(self, version: int) -> None:
        self._kept.discard(version)
        self._hold(self._versions)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)

    def _hold(self, versions: dict[int, list[bytes]]) -> None:
        self._versions = {version: versions[version] for version in {max(versions), *self._kept}}

    def _serve(self) -> None:
        while not self._closed.is_set():
            for peer, request in self._listener.receive(0.1):
                if isinstance(request, FetchBucket):
                    self._answer(peer, request)
                else:
                    self.refused["unexpected"] += 1
        self._listener.close(flush=False)

    def _answer(self, peer: bytes, request: FetchBucket) -> None:
        buckets = self._versions.get(request.version, [])
        if not 0 <= request.index < len(buckets):
            self._listener.send(peer, Gone(request.version))
            return
        bucket = buckets[request.index]
        header = Bucket(
            request.version, request.index, len(buckets), xxhash.xxh3_128_hexdigest(bucket)
        )
        self._listener.send(peer, header, bucket)
        self.bytes_sent += len(bucket)
