"""These tests read launch scripts as Bash would, without running them."""

import subprocess
import sys

import pytest

from asyncrl.commands.verl.script import launch_command
from asyncrl.commands.verl.unknown import UNKNOWN, variables_to_set
from asyncrl.commands.verl.values import parse_value
from tests.support.verl_scripts import ACTOR, PLAIN_GRPO, import_verl


def value_of_x(lines):
    script = f'{lines}\npython data.x="$x"'
    *_, word = launch_command(script, ["first"], {"SET": "yes"}, "/jobs/a/run.sh")
    return word.removeprefix("data.x=")


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ("x=${SET:-no}", "yes"),
        ("x=${UNSET:-${SET}-${UNSET-2}}", "yes-2"),
        (": ${x:=a}; x+=b", "ab"),
        ("export x='$SET'\"$SET $SET\"", "$SETyes yes"),
        ("a=7; x=$(( -${a} / 2 + a % 4 * 2**3 ))", "21"),
        ("x=$1", "first"),
        ("shift; x=${1:-none}", "none"),
        ("f() { x=${1:-a}$#; }; f b; x+=$1", "b1first"),
        ("[ $SET = yes ] && x=a || x=b", "a"),
        ('x=a; [ -z "$UNSET" ] && x=b', "b"),
        ("if [[ $SET == no ]]; then x=a; elif [ $SET = yes ]; then x=b; else x=c; fi", "b"),
        ("x=a; if [ $SET = no ] && grep -q a b; then x=b; fi", "a"),
        ("x=a; if [[ -n $SET && $SET == y* ]]; then x=b; fi", "b"),
        ("x=a; if [ $SET = yes ] && { false || [ 2 -gt 1 ]; }; then x=b; fi", "b"),
        ("x=a; if ! [ $SET = yes ]; then x=b; fi", "a"),
        ("case $SET in n*) x=a;; y*|z) x=b;; *) x=c;; esac", "b"),
        ("f() { x=a; }; x=b", "b"),
        ("f() { x=a; }; x=b; f", "a"),
        ("f() { local x=a; }; x=b; f", "b"),
        ("x=a; (x=b)", "a"),
        ("f() { [ $SET = yes ] && return; x=b; }; x=a; f; x+=c", "ac"),
        ("unset SET; x=${SET:-no}", "no"),
        ("shift; x=a; while [[ $# -gt 0 ]]; do x=$1; shift; done", "a"),
        ('x=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)', "/jobs"),
        ("cd /data; x=$(pwd)/a", "/data/a"),
    ],
)
def test_a_value_that_is_known(lines, value):
    assert value_of_x(lines) == value


@pytest.mark.parametrize(
    ("lines", "variables"),
    [
        ("x=$UNSET", ["UNSET"]),
        ("y=$A; x=$(( y * B + ${C:-2} ))", ["A", "B"]),
        ("x=${GPUS:-$(nvidia-smi -L | wc -l)}", ["GPUS"]),
        ('x=a; if [ "$MODE" = long ]; then x=b; fi', ["MODE"]),
        ("case $MODE in a) x=1;; b) x=2;; esac", ["MODE"]),
        ("x=$2", ["2"]),
        ("x=`date`", []),
        ("x=$((1 / 0))", []),
        ("grep -q a b && x=a", []),
        ("x=a; if grep -q a b; then x=b; fi", []),
        ("f() { x=b; }; x=a; if grep -q a b; then f; fi", []),
        ("for x in a b; do :; done", []),
        ("f() { grep -q a b && return; x=b; }; x=a; f", []),
        ("x=a; read x", []),
        ("x=1; ((x *= 2))", []),
        ("x=1; let x=x*2", []),
    ],
)
def test_a_value_that_only_running_would_give(lines, variables):
    value = value_of_x(lines)
    assert (UNKNOWN in value, variables_to_set(value)) == (True, variables)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("TRUE", True),
        ("no", "no"),
        ("'5'", "5"),
        ("0.5_2.0", "0.5_2.0"),
        ("2024-01-01", "2024-01-01"),
        ("['a, b', c,1e-3]", ["a, b", "c", 1e-3]),
        ('{a:{"b": [1]},url:s3://x}', {"a": {"b": [1]}, "url": "s3://x"}),
        ("[1,", "[1,"),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, value):
    assert parse_value(text) == value


def test_a_doubtful_override_marks_the_config_only_if_it_matters(cli):
    def imported(override):
        branch = f'MORE=(); if [ "$FAST" = 1 ]; then MORE+=({override}); fi\n'
        return import_verl(cli, '"${MORE[@]}"', script=branch + PLAIN_GRPO)

    assert imported(f"{ACTOR}.use_torch_compile=False").mark == ""
    doubtful = imported(f"{ACTOR}.optim.lr=1e-3")
    assert ("variable FAST" in doubtful.mark, doubtful.config.learner.lr) == (True, 1e-6)


def test_a_sourced_file_is_read_or_marks_the_config(cli, tmp_path):
    script = 'source env/bin/activate\n. "$(dirname "$0")/common.sh"\n' + PLAIN_GRPO
    rate = f"{ACTOR}.optim.lr=${{rate:-1e-6}}"
    assert "common.sh` could not be read" in import_verl(cli, rate, script=script).mark
    (tmp_path / "common.sh").write_text("rate=3e-5\ntouch was-run\n")
    imported = import_verl(cli, rate, script=script)
    assert (imported.mark, imported.config.learner.lr) == ("", 3e-5)
    assert not (tmp_path / "was-run").exists()


def test_overrides_after_the_script_are_not_its_numbered_arguments(cli, tmp_path):
    (tmp_path / "run.sh").write_text(PLAIN_GRPO.replace("acme/small-model", "${1:-acme/usual}"))
    assert "path: acme/usual\n" in cli("import", "verl", "run.sh", "data.seed=3")[1]
    assert "path: acme/mine\n" in cli("import", "verl", "run.sh", "acme/mine", "data.seed=3")[1]


@pytest.mark.parametrize("script", ["echo hi", "a data.x=1\nb data.x=2", "f() { f; }; f"])
def test_a_script_without_one_clear_command(cli, tmp_path, script):
    (tmp_path / "run.sh").write_text(script)
    assert cli("import", "verl", "run.sh")[0] == 2


@pytest.mark.slow
def test_the_other_commands_do_not_load_the_shell_parser():
    program = "import sys, asyncrl.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "asyncrl.cli.import_verl" in loaded
    assert [name for name in loaded if name.startswith("tree_sitter")] == []
