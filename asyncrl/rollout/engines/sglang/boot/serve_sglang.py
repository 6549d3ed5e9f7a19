"""Start SGLang's server with the arguments given, or with `--check` first, only parse them."""

import argparse
import gc
import json
import os
import socket
import sys
import tempfile
import threading
from typing import Any


def keep_files_in_scratch() -> None:
    """A killed server cannot clean up, so it must write nowhere but in $TMPDIR, which we remove."""
    import tqdm
    from sglang.srt.managers import load_snapshot
    from sglang.srt.utils import stale_shm_cleanup

    # Segments cannot be in a folder. Those that are named after $TMPDIR go with it.
    stale_shm_cleanup._SGL_SHM_PREFIX = os.path.basename(tempfile.gettempdir()) + ".segment"
    tqdm.tqdm.set_lock(threading.RLock())  # tqdm's own lock is a semaphore in /dev/shm
    usual_path = load_snapshot.shm_path_for
    load_snapshot.shm_path_for = lambda *names: os.path.join(
        tempfile.gettempdir(), os.path.basename(usual_path(*names))
    )


def let_update_groups_meet_in_files() -> None:
    """SGLang makes a TCP address of whatever it is given."""
    from sglang.srt.utils.network import NetworkAddress

    to_tcp = NetworkAddress.to_tcp
    NetworkAddress.to_tcp = lambda at: at.host if at.host.startswith("file://") else to_tcp(at)


def report_versions_in_every_event() -> None:
    """An event can hold tokens of two versions, and SGLang says which only in a request's last."""
    from sglang.srt.managers.scheduler_components import output_streamer

    accumulator = output_streamer._GenerationStreamAccumulator
    usual_accept = accumulator.accept

    def accept(self: Any, *, req: Any) -> None:
        rows = len(self.weight_versions)
        usual_accept(self, req=req)
        if len(self.weight_versions) > rows and self.weight_versions[-1] is None:
            self.weight_versions[-1] = output_streamer.compute_weight_version_spans(
                req.weight_version_events, self.current_weight_version, req.send_token_offset
            )

    accumulator.accept = accept


# At the top, because SGLang's workers are spawned: they import this file, and do not run it.
gc.set_threshold(100_000)  # or collecting takes a fifth of the time to import
IS_ON_CPU = os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
if IS_ON_CPU:
    import sglang_on_cpu  # type: ignore[import-not-found]

    sglang_on_cpu.install()
keep_files_in_scratch()
let_update_groups_meet_in_files()
report_versions_in_every_event()


def check(arguments: list[str]) -> None:
    """Print, as JSON, each option with the field that it sets, and what is wrong with these."""
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    options = {
        option: action.dest for action in parser._actions for option in action.option_strings
    }
    try:
        _, left_over = parser.parse_known_args(["--model-path", "unused", *arguments])
        problem = f"SGLang does not understand {' '.join(left_over)}" if left_over else None
    except argparse.ArgumentError as error:
        problem = str(error)
    print(json.dumps({"options": options, "problem": problem}))


def serve_on(listener: socket.socket) -> None:
    """Make SGLang answer on a socket that listens already, and bind no HTTP port of its own."""
    from sglang.srt.entrypoints import engine, http_server

    listener.set_inheritable(False)
    http_server._reserve_http_socket = lambda _: listener
    engine.launch_dummy_health_check_server = lambda *_: None  # nobody asks a further node


def serve(arguments: list[str]) -> None:
    if IS_ON_CPU:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--model-path")
        sglang_on_cpu.import_model(parser.parse_known_args(arguments)[0].model_path)

    import processed_images  # type: ignore[import-not-found]
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    # The keys come by standard input, because any user can read a command line.
    api_key, admin_key, descriptor = sys.stdin.readline().split()
    load_plugins()
    serve_on(socket.socket(fileno=int(descriptor)))
    keys = ["--api-key", api_key, "--admin-api-key", admin_key]
    processed_images.install()
    run_server(prepare_server_args([*arguments, *keys]))


if __name__ == "__main__":
    if sys.argv[1] == "--check":
        check(sys.argv[2:])
    else:
        serve(sys.argv[1:])
