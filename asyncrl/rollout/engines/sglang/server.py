"""This module starts, watches and stops an SGLang server's processes."""

import contextlib
import json
import secrets
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from asyncrl.config import Config
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.sglang import options
from asyncrl.rollout.engines.sglang.model_options import model_options

IDLE_CPU_SHARE = 0.05
LOG_LINES_IN_ERROR = 12


@dataclass(frozen=True)
class ServerNode:
    """This record describes one node's part in a server that spans several."""

    node: int
    nodes: int
    ip: str
    rendezvous: str  # a file that all of the replica's nodes see


class Server:
    """A server is the SGLang processes of one replica on this node. Making one starts them."""

    def __init__(
        self,
        config: Config,
        model: ModelFacts,
        model_files: Path,
        scratch: Path,
        log: Path,
        seed: int,
        part: ServerNode | None = None,
    ) -> None:
        self.api_key = secrets.token_hex(16)
        self.admin_key = secrets.token_hex(16)
        self._log = log
        self._frozen_s = config.faults.frozen_s
        # Before its first token, a server on a GPU may sit idle while another compiles its kernels.
        self._patience_s = config.faults.start_s if config.run.device == "cuda" else self._frozen_s
        # This holds when the server fell silent, and its CPU time then.
        self._silence: tuple[float, float] | None = None

        # The server inherits this socket. While it listens, no other program can take its port.
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        for_model = model_options(config, json.loads((model_files / "config.json").read_bytes()))
        settings = options.server_options(config, model, model_files, seed, for_model)
        settings["port"] = port
        environment = options.server_environment(config) | {
            "TMPDIR": str(scratch),  # a killed server leaves its sockets behind
            # Its ranks meet through a file, because a TCP store listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
        }
        if part is not None:
            settings |= {"nnodes": part.nodes, "node_rank": part.node}
            environment["SGLANG_HOST_IP"] = part.ip
            environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{part.rendezvous}"
        command = [options.interpreter(config), str(options.SCRIPT)]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command + options.as_arguments(settings),
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[self._listener.fileno()],
                process_group=0,  # out of reach of an environment's script that signals its group
            )
        assert self._process.stdin is not None
        with self._process.stdin as keys:
            keys.write(f"{self.api_key} {self.admin_key} {self._listener.fileno()}\n".encode())

    def check(self, owes_answer: bool) -> None:
        """Raise if the server has died, or if it owes an answer and has long been doing nothing."""
        if self._process.poll() is not None:
            raise self.error(f"exited with code {self._process.returncode}")
        now = time.monotonic()
        if not owes_answer:
            self._silence = None
        elif self._silence is None:
            self._silence = now, -1.0
        elif self._silence[1] < 0 and now - self._silence[0] > 0.5:
            # Reading CPU time is costly, so it is done only once the server is slow to answer.
            self._silence = now, self._cpu_seconds()
        elif self._silence[1] >= 0 and now - self._silence[0] > self._patience_s:
            # A long prefill is silent too, but it keeps a processor busy.
            if self._cpu_seconds() - self._silence[1] < IDLE_CPU_SHARE * self._frozen_s:
                raise self.error(f"is frozen: silent and idle for {self._patience_s:g} s")
            self._silence = None

    def note_tokens(self) -> None:
        """Note that the server has sampled, and so no longer needs the patience of its start."""
        self._patience_s = self._frozen_s

    def error(self, what_happened: str) -> RuntimeError:
        """Make an error that says what the server did, and quotes the end of its log."""
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 8192))
            lines = log.read().decode(errors="replace").strip().splitlines()
        tail = "\n".join(line[:300] for line in lines[-LOG_LINES_IN_ERROR:])
        return RuntimeError(f"The SGLang server {what_happened}. The end of {self._log}:\n{tail}")

    def stop(self) -> None:
        # The server holds nothing worth saving, and if frozen it would ignore a gentler signal.
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait(timeout=30)
        self._listener.close()

    def _processes(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                # The sum includes ended children, or it would fall each time a compiler exits.
                seconds += times.user + times.system + times.children_user + times.children_system
        return seconds
