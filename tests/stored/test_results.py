"""What earlier versions computed and stored still holds."""

from pathlib import Path

import pytest
import torch

import reduce_runtime as rr
import released_calls
import stored_layers
from helpers import assert_same_bits, values

FILES = Path(__file__).with_name("files")
RESULTS = torch.load(FILES / "results-v1.pt", weights_only=True)
LAYERS = torch.load(FILES / "results-v2.pt", weights_only=True)

pytestmark = pytest.mark.usefixtures("on_the_reference")


def test_gradients_and_tangents_keep_their_bits():
    for name, found in released_calls.derivatives().items():
        assert_same_bits(found, RESULTS[name], name)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the file")
def test_an_exported_program_runs():
    model = torch.export.load(FILES / "program-v1.pt2").module()
    assert_same_bits(model(released_calls.sample()), RESULTS["program"])


def test_layers_and_their_gradients_keep_their_bits():
    assert_same_bits(stored_layers.results(stored_layers.Model()), LAYERS["results"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the file")
def test_exported_maps_and_layers_run():
    model = torch.export.load(FILES / "program-v2.pt2").module()
    assert_same_bits(stored_layers.results(model), LAYERS["results"])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("scale", [1, 2.0**100])
def test_a_stored_stream_goes_on_even_past_the_plain_range(version, scale):
    newer = torch.load(FILES / "accumulators-v3.pt", weights_only=True)
    x = torch.cat([stored_layers.X[:, :11], stored_layers.X[:, 11:] * scale], 1)
    for (label, masked), checkpoint in (LAYERS["checkpoints"] if version == 2 else newer).items():
        name, options = stored_layers.STREAMS[label]
        mask = stored_layers.MASK if masked else None
        accumulator = rr.Accumulator(name, 1, **options)
        accumulator.load_state_dict(checkpoint)
        accumulator.update(x[:, 11:], where=mask[:, 11:] if masked else None)
        assert checkpoint["version"] == version
        expected = getattr(rr, name)(x, dim=1, where=mask, **options)
        assert_same_bits(accumulator.result(), expected, label)


def test_a_stored_backward_graph_runs():
    x, g = values((4, 9)).requires_grad_(), values((4,))
    y = rr.std(x, 1)
    options = ("std", [1], False, None, [1.0], None)
    stored = torch.ops.reduce_runtime.reduce_backward(
        [g], 0, [x.detach()], None, [y.detach()], *options
    )
    assert_same_bits(stored, torch.autograd.grad(y, x, g)[0])
