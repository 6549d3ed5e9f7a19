"""The message that ends a stalled run: who waits for whom, and where each role is."""

import contextlib
from pathlib import Path

from asyncrl.launch.fleet import Fleet

STACK_LINES_SHOWN = 8


def explain_stall(
    fleet: Fleet, stall_s: float, groups: dict[str, int], stacks: dict[str, str], stacks_file: Path
) -> str:
    """Write every role's stacks to `stacks_file`, and return a message with the main threads'."""
    lines = [f"The run stalled: no progress for faults.stall_s={stall_s:g}."]
    lines += [f"  {name} is {role.doing}" for name, role in fleet.roles.items()]
    lines.append(f"Groups: {', '.join(f'{count} {state}' for state, count in groups.items())}.")
    for name, stack in stacks.items():
        main_thread = stack.strip().split("\n\n")[-1].splitlines()[1:]
        lines += [f"The stack of {name}, innermost first:", *main_thread[:STACK_LINES_SHOWN]]
    if save_stacks(stacks, stacks_file):
        lines.append(f"Every thread's stack is in {stacks_file}")
    return "\n".join(lines)


def save_stacks(stacks: dict[str, str], file: Path) -> bool:
    """Write the roles' stacks to a file, and say whether the disk took them."""
    with contextlib.suppress(OSError):
        file.write_text("\n".join(f"=== {name}\n{stack}" for name, stack in stacks.items()))
        return True
    return False
