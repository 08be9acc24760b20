"""Scripts are read as Bash would run them, and are never run."""

import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from makelm.errors import UserError
from makelm.importers.shell import Script
from makelm.importers.values import spelled, unknown_parts

SCRIPTS = [
    "A='x  y'; show $A \"$A\" '$A' \\$A ${A}z \"\" a\\ b",
    'A="1 \\\n 2"; show $A \\\n 3 # $A \\\n',
    "A=1; A+=2; B=$A; A=3; show $A $B a#b",
    'A=(x "y z"\n # it\'s\n w); A+=(v); show "${A[@]}" ${A[@]} ${A[1]} $A',
    'E=; show ${U:-d} ${E:-d} "${E-d}" ${E:+p} ${V:=5} $V ${V:+q} ${U:-${V}0}',
    "N=6; show $((N * 2 + 1)) $(( ($N + 1) / 2 )) $((2 ** N % 5)) $(expr $N \\* 3) `expr $N - 1`",
    "F=/a/b.c.d; show ${F##*/} ${F#*/} ${F%.*} ${F%%.*}",
    'X=b; if [ "$X" = a ]; then R=1; elif [[ $X == b ]]; then R=2; else R=3; fi; show $R',
    "N=4; R=0\nif [ $N -gt 4 ]\nthen\n R=1\n if true; then R=2; fi\nfi\nshow $R",
    'R=1; [ -z "" ] && R=2; [ ! 1 -eq 1 ] && R=3; [ a = b ] || S=4; show $R $S',
    "S=1.3B\ncase $S in\n 125M) L=12;;\n 1.3B|2B)\n L=24\n ;;\n *) L=0;;\nesac\nshow $L",
    'O="--a 1"; C="show $O \'b c\'"; eval $C',
    "cat <<END >/dev/null\nshow no's\nEND\nshow yes 2>&1",
    "A=1; A=2 true; export B=$A C; show $A $B; exit; show late",
]


def shown(script):
    reader = Script(Path("job.sh"))
    reader.read(script)
    (words,) = [words for words in reader.commands if words[0].text == "show"]
    return [word.text for word in words[1:]]


@pytest.mark.parametrize("script", SCRIPTS)
def test_words_are_those_that_bash_passes(script):
    program = f"show() {{ printf '%s\\0' \"$@\"; }}\n{script}"
    printed = subprocess.run(["bash", "-c", program], capture_output=True, text=True, check=True)
    assert shown(script) == printed.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    "script",
    [
        "A=$(date); show $A",
        "A=1; if [ -f x ]; then A=2; fi; show $A",
        "A=1; if grep -q a b; then A=2; fi; show $A",
        "A=1; [[ a = a && $U = b ]] && A=2; show $A",
        "A=1; for A in 2 3; do show $A; done",
        "A=1; function f { A=2; }; show $A",
        "A=1; ((A++)); show $A",
        "A=1; let A=2; show $A",
        "A=1; case $1 in x) A=2;; esac; show $A",
        "A=ab; show ${A/a/b}",
        "show $((1 / 0))",
    ],
)
def test_what_only_running_would_tell_stays_unknown(script):
    (word,) = shown(script)
    assert unknown_parts(word)


def test_nothing_is_run_and_the_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "value")
    touch = f"touch {shlex.quote(str(tmp_path / 'ran'))}"
    words = shown(f"{touch}; eval {touch}; show $({touch}) `{touch}` $MINE")
    assert [spelled(word) for word in words] == ["$(...)", "$(...)", "$MINE"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("A=x\n" + "A=$A$A\n" * 40, "job.sh:21: .* over 1,000,000 characters"),
        ("A='eval $A'\neval $A", "nests too deeply"),
        ('A=1\nB="open\nshow', "job.sh:2: a quote"),
    ],
)
def test_broken_scripts_are_refused_with_the_line(script, message):
    with pytest.raises(UserError, match=message):
        shown(script)


PIECES = [*"'\"`$(){}[];&|<>#\\\n =A1-:", "if ", "then ", "fi", "case ", " in ", "esac", "eval "]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.text("a '\"$\\\n#;*é"))
def test_any_text_is_read_or_refused_and_quoting_round_trips(noise, word):
    with suppress(UserError):
        Script(Path("job.sh")).read(noise)
    assert shown(f'A={shlex.quote(word)}; show "$A" {shlex.quote(word)}') == [word, word]
