import contextlib
import gc
import itertools

import pytest

import misrounding
import recorded_program
import reduce_runtime as rr
from reduce_runtime._runtime import registry
from reduce_runtime.cli import main


@pytest.fixture(scope="module", autouse=True)
def alone():
    """A record looks for optimizers among all objects, and must not find those of other tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def override():
    """On the reference, or on one of the misrounding backends."""
    backends = (*rr.backends(), *misrounding.reduce_runtime_backends())
    with pytest.MonkeyPatch.context() as patch, rr.override() as handle:
        patch.setattr(registry, "_installed", lambda: backends)
        with rr.use_backend("reference"):
            yield handle


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Record a function, by default the training run, and return the file."""
    folder, numbers = tmp_path_factory.mktemp("records"), itertools.count()

    def run(function=recorded_program.train, detail=None, backend=None, **options):
        path = folder / f"{next(numbers)}.rec"
        chosen = rr.use_backend(backend) if backend else contextlib.nullcontext()
        with rr.record(path, detail=detail), chosen:
            function(**options)
        return path

    return run


@pytest.fixture
def compare(capsys):
    """The status, and what it says after naming the runs."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["compare", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, out.partition("\n\n")[2] + err

    return run
