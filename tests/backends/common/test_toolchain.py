import os
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from reduce_backends.common.toolchain import (
    BuildError,
    Compiler,
    Sdk,
    host_compiler,
    import_failure,
)

ARGUMENTS = ["-shared", "-fPIC", "main.cpp"]
SOURCES = {
    "main.cpp": '#include "parts/value.h"\nextern "C" int value() { return VALUE; }',
    "parts/value.h": "#ifndef VALUE\n#define VALUE 1\n#endif",
}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def counting(tmp_path):
    """The host's compiler behind a script that counts builds and has a version of its own."""
    folder = shlex.quote(str(tmp_path))
    (tmp_path / "version").write_text("1")
    path = script(
        tmp_path / "cc",
        f'[ "$1" = --version ] && exec cat {folder}/version\n'
        f'echo >> {folder}/builds\nexec {shlex.join(host_compiler().command)} "$@"',
    )
    return lambda: Compiler((str(path),)), lambda: len((tmp_path / "builds").read_text())


def test_only_a_change_of_compiler_flags_or_sources_builds_again(counting, tmp_path):
    compiler, builds = counting
    assert compiler().load(ARGUMENTS, SOURCES).value() == 1
    compiler().build(ARGUMENTS, SOURCES)  # from the disk, as in a new process
    assert builds() == 1
    assert compiler().load([*ARGUMENTS, "-DVALUE=2"], SOURCES).value() == 2
    assert compiler().load(ARGUMENTS, SOURCES | {"parts/value.h": "#define VALUE 3"}).value() == 3
    (tmp_path / "version").write_text("2")
    compiler().load(ARGUMENTS, SOURCES)
    assert builds() == 4
    os.utime(tmp_path / "cc", (0, 0))  # as after an update that prints the same version
    compiler().load(ARGUMENTS, SOURCES)
    assert builds() == 5


def test_racing_threads_build_once(counting):
    compiler, builds = counting
    with ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(lambda _: compiler().load(ARGUMENTS, SOURCES), range(4)))
    assert (len(libraries), builds()) == (1, 1)


def test_a_signal_handler_may_load_what_its_thread_is_building(tmp_path):
    once, host = shlex.quote(str(tmp_path / "once")), shlex.join(host_compiler().command)
    interrupt = f'[ "$1" != --version ] && mkdir {once} && kill -USR1 $PPID'
    compiler = Compiler((str(script(tmp_path / "cc", f'{interrupt}\nexec {host} "$@"')),))
    loaded = []
    before = signal.signal(
        signal.SIGUSR1, lambda *_: loaded.append(compiler.load(ARGUMENTS, SOURCES))
    )
    try:
        library = compiler.load(ARGUMENTS, SOURCES)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert loaded == [library]


def test_errors_carry_their_cause(tmp_path):
    with pytest.raises(BuildError, match=r"(?s)main\.cpp -o output` failed.*out of cheese"):
        host_compiler().load(ARGUMENTS, {"main.cpp": "#error out of cheese"})
    with pytest.raises(BuildError, match=r"do not load.*absent"):
        host_compiler().load(ARGUMENTS, {"main.cpp": "extern int absent; int* p = &absent;"})
    with pytest.raises(BuildError, match=r"cannot run .*No such file"):
        Compiler((str(tmp_path / "gone"),)).load(ARGUMENTS, SOURCES)


def test_an_sdk_is_found_by_variable_then_path_then_default(tmp_path, monkeypatch):
    find = Sdk("the kit", ("KIT_HOME", "KIT_PATH"), "bin/kitc", str(tmp_path / "default")).find
    monkeypatch.setenv("PATH", str(tmp_path / "links"))
    with pytest.raises(FileNotFoundError, match=r"kitc is neither on PATH nor .*set KIT_HOME"):
        find()
    script(tmp_path / "default/bin/kitc", "")
    assert find() == tmp_path / "default"
    (tmp_path / "links").mkdir()
    (tmp_path / "links/kitc").symlink_to(script(tmp_path / "linked/bin/kitc", ""))
    assert find() == tmp_path / "linked"
    monkeypatch.setenv("KIT_PATH", str(script(tmp_path / "named/bin/kitc", "").parents[1]))
    assert find() == tmp_path / "named"
    monkeypatch.setenv("KIT_HOME", str(tmp_path / "typo"))
    with pytest.raises(FileNotFoundError, match=r"KIT_HOME is .*typo, which has no bin/kitc"):
        find()


def test_a_broken_package_is_told_from_a_missing_one(tmp_path, monkeypatch):
    (tmp_path / "torch_broken.py").write_text("import its_driver")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_failure("json") is None
    assert import_failure("torch_absent") == "torch_absent is not installed"
    assert "fails to import" in import_failure("torch_broken")
    assert "its_driver" in import_failure("torch_broken")
