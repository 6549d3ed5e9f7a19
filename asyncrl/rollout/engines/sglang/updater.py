"""This module puts new weights into an SGLang server that is idle or paused."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from asyncrl.weights.collective_receiver import PendingBroadcast
from asyncrl.wire.messages import Manifest


class Updater:
    """An updater has the server load weights from files, or receive them by a broadcast."""

    def __init__(self, control: Callable[[str, dict[str, Any]], Awaitable[None]]) -> None:
        self._control = control
        self._groups: set[str] = set()  # the update groups that the server has joined

    async def update(self, weights: Path | PendingBroadcast, version: int) -> None:
        # No flush: it takes a second, and each load has a cache key of its own anyway.
        common = {"weight_version": str(version), "flush_cache": False}
        if isinstance(weights, Path):
            files = {"model_path": str(weights), "load_format": "safetensors"}
            await self._control("/update_weights_from_disk", common | files)
            return
        for manifest, _ in weights.stages:
            if manifest.group not in self._groups:
                await self._join(weights, manifest)
        await self._control("/begin_weight_update", {})
        for manifest, start_bucket in weights.stages:
            for shapes in manifest.buckets:
                bucket = {
                    "names": list(shapes),
                    "shapes": list(shapes.values()),
                    "dtypes": [weights.dtype_of(name) for name in shapes],
                    "group_name": manifest.group,
                    "load_format": "flattened_bucket",
                }
                start_bucket()
                await self._in_time(weights, "/update_weights_from_distributed", common | bucket)
        await self._control("/end_weight_update", {})

    async def _join(self, broadcast: PendingBroadcast, manifest: Manifest) -> None:
        group = {
            "master_address": f"file://{manifest.rendezvous}",  # see boot/serve_sglang.py
            "master_port": 0,
            "rank_offset": 1,
            "world_size": 1 + broadcast.ranks,
            "group_name": manifest.group,
            "backend": broadcast.backend,
        }
        await self._in_time(broadcast, "/init_weights_update_group", group)
        self._groups.add(manifest.group)

    async def _in_time(self, broadcast: PendingBroadcast, route: str, body: dict[str, Any]) -> None:
        """Put a time limit on a call, since SGLang would wait half an hour for a silent sender."""
        try:
            await asyncio.wait_for(self._control(route, body), broadcast.timeout_s)
        except TimeoutError:
            waited = f"{broadcast.timeout_s:g} s (faults.frozen_s)"
            raise RuntimeError(f"SGLang waited {waited} for the learner in {route}.") from None
