"""The operators that only devices have, written with the CPU's. All get and give CPU tensors."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from reduce_runtime._override.audit.ledger import with_serving
from stand_in.operators import on_host

aten = torch.ops.aten
RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def gradients(function, inputs, seeds):
    """Autograd within a kernel. An input that is None or holds integers gets None."""
    keys = torch._C.DispatchKeySet
    only_autograd = keys(torch.DispatchKey.CPU).add(torch.DispatchKey.ADInplaceOrView)

    def differentiate():
        leaves = [x if x is None else x.detach().clone() for x in inputs]
        wanted = [x.requires_grad_() for x in leaves if x is not None and x.is_floating_point()]
        results = pytree.tree_leaves(function(*leaves))
        pairs = zip(results, seeds, strict=False)
        used = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
        ends, starts = zip(*used, strict=True)
        found = iter(torch.autograd.grad(ends, wanted, starts, materialize_grads=True))
        return [next(found).detach() if x is not None and x.requires_grad else None for x in leaves]

    with (
        torch._C._ForceDispatchKeyGuard(only_autograd, keys(torch.DispatchKey.AutocastCPU)),
        torch.enable_grad(),
    ):
        return with_serving(True, differentiate)


@contextlib.contextmanager
def _drawing_again(state):
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield


def _nothing():
    return torch.empty(0, dtype=torch.uint8)


# What CUDA's kernels take beyond the CPU's


@on_host("histc")
def _histogram(x, *args):
    return torch.histc(x if x.is_floating_point() else x.double(), *args).to(x.dtype)


for _name in ("_softmax", "_log_softmax"):

    @on_host(_name)
    def _softmax(x, dim, widens, name=_name):
        return getattr(aten, name)(x.float() if widens else x, dim, False)

    @on_host(f"{_name}_backward_data")
    def _softmax_backward(grad, y, dim, dtype, name=_name):
        return getattr(aten, f"{name}_backward_data")(grad, y, dim, grad.dtype).to(dtype)


# Convolutions and norms


@on_host("cudnn_convolution")
def _convolution(x, weight, padding, stride, dilation, groups, *switches):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


@on_host("cudnn_convolution_transpose")
def _transposed(x, weight, padding, extra, stride, dilation, groups, *switches):
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@on_host("_conv_depthwise2d")
@on_host("conv_depthwise3d")
def _depthwise(x, weight, size, bias, stride, padding, dilation):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])


on_host("convolution_overrideable")(aten.convolution)


@on_host("convolution_backward_overrideable")
def _convolution_backward(grad, x, weight, *options):
    return aten.convolution_backward(grad, x, weight, [grad.shape[1]], *options)


@on_host("cudnn_batch_norm")
def _batch_norm(*args):
    return *aten.native_batch_norm(*args), _nothing()


@on_host("cudnn_batch_norm_backward")
def _batch_norm_backward(x, grad, *rest):
    *saved, eps, _ = rest
    return aten.native_batch_norm_backward(grad, x, *saved, True, eps, [True] * 3)


@on_host("_fused_rms_norm_backward")
def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    dims, normal = list(range(-len(shape), 0)), x * scale
    weighted = grad.to(normal.dtype) * (1 if weight is None else weight)
    of_x = (weighted - normal * (weighted * normal).mean(dims, keepdim=True)) * scale
    of_weight = (grad * normal).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return of_x.to(x.dtype), of_weight


@on_host("cudnn_grid_sampler")
def _sample(x, grid):
    return F.grid_sample(x, grid, align_corners=True)


@on_host("cudnn_grid_sampler_backward")
def _sample_backward(x, grid, grad):
    return aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])


# Recurrent layers. A cell's workspace holds what its backward pass needs to compute it again.


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_step(gates, c):
    enter, forget, new, leave = gates.chunk(4, 1)
    c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * c.tanh(), c


@on_host("_thnn_fused_lstm_cell")
def _lstm_cell(of_x, of_h, c, x_bias=None, h_bias=None):
    gates = _biased(_biased(of_x + of_h, x_bias), h_bias)
    return *_lstm_step(gates, c), gates


@on_host("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(h_grad, c_grad, c, new_c, gates, biased):
    of_gates, of_c = gradients(_lstm_step, (gates, c), (h_grad, c_grad))
    return of_gates, of_c, of_gates.sum(0) if biased else None


def _gru_step(workspace):
    x_reset, x_keep, x_new, h_reset, h_keep, h_new, h = workspace.chunk(7, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (h - new)


@on_host("_thnn_fused_gru_cell")
def _gru_cell(of_x, of_h, h, x_bias=None, h_bias=None):
    workspace = torch.cat([_biased(of_x, x_bias), _biased(of_h, h_bias), h], 1)
    return _gru_step(workspace), workspace


@on_host("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad, workspace, biased):
    (whole,) = gradients(_gru_step, [workspace], [grad])
    parts = [x.clone() for x in whole.split(3 * grad.shape[1], 1)]
    return *parts, *(x.sum(0) if biased else None for x in parts[:2])


def _layers(per_layer, options, x, h, c, *weights):
    mode, _, _, layers, batch_first, dropout, train, both_ways, batches = options[:9]
    state, common = h if c is None else (h, c), (per_layer > 3, layers, dropout, train, both_ways)
    function = getattr(torch, RNN_MODES[mode])
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        if batches:
            return function(x, torch.tensor(batches), state, weights, *common)
        return function(x, state, weights, *common, batch_first)


@on_host("_cudnn_rnn")
def _rnn(x, weights, per_layer, flat, h, c, *options):
    state = torch.get_rng_state()
    y, h, *c = _layers(per_layer, options, x, h, c, *weights)
    return y, h, c[0] if c else x.new_empty(0), state, x.new_empty(0)


@on_host("_cudnn_rnn_backward")
def _rnn_backward(x, weights, per_layer, flat, h, c, y, *rest):
    seeds, (*options, state, _) = rest[:3], rest[3:]
    with _drawing_again(state):
        found = gradients(
            functools.partial(_layers, per_layer, options), (x, h, c, *weights), seeds
        )
    return *found[:3], found[3:]


# Attention. In place of a Philox seed, the forward pass keeps the state of the generator.


def _attend(query, key, value, bias, dropout, causal, scale):
    return aten._scaled_dot_product_attention_math(
        query, key, value, bias, dropout, causal, scale=scale, enable_gqa=True
    )[0]


def _attention(query, *args):
    """The result, with heads inside positions, a logsumexp without values, and the state."""
    state, y = torch.get_rng_state(), _attend(query, *args)
    return y.transpose(1, 2).contiguous().transpose(1, 2), torch.zeros(y.shape[:-1]), state


def _attention_backward(grad, tensors, state, *options):
    with _drawing_again(state):
        return tuple(gradients(lambda *xs: _attend(*xs, *options), tensors, [grad]))


def _nine_results(query, key, *args):
    y, sums, state = _attention(query, key, *args)
    return y, sums, None, None, query.shape[2], key.shape[2], state, _nothing(), _nothing()


@on_host("_scaled_dot_product_flash_attention")
def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    return _nine_results(query, key, value, None, dropout, causal, scale)


@on_host("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad, query, key, value, *rest, scale=None):
    dropout, causal, state, _ = rest[-4:]
    return _attention_backward(grad, (query, key, value, None), state, dropout, causal, scale)[:3]


@on_host("_scaled_dot_product_cudnn_attention")
def _cudnn(query, key, value, bias, sums, dropout=0.0, causal=False, debug=False, *, scale=None):
    y, *rest = _nine_results(query, key, value, bias, dropout, causal, scale)
    return torch.empty_like(query).copy_(y) if y.shape == query.shape else y, *rest


@on_host("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(grad, query, key, value, y, sums, state, offset, bias, *rest, scale=None):
    return _attention_backward(grad, (query, key, value, bias), state, *rest[-2:], scale)[:3]


@on_host("_scaled_dot_product_efficient_attention")
def _efficient(query, key, value, bias, sums, dropout=0.0, causal=False, *, scale=None):
    return *_attention(query, key, value, bias, dropout, causal, scale), _nothing()


@on_host("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(grad, *args, scale=None):
    state, _, dropout, _, causal = (*args, False)[6:11]
    return _attention_backward(grad, args[:4], state, dropout, causal, scale)


@on_host("_scaled_dot_product_fused_attention_overrideable")
def _vendors(query, key, value, bias=None, dropout=0.0, causal=False, debug=False, *, scale=None):
    return _nine_results(query, key, value, bias, dropout, causal, scale)


@on_host("_scaled_dot_product_fused_attention_overrideable_backward")
def _vendors_backward(grad, *args, scale=None):
    dropout, causal, state, _ = args[-4:]
    return _attention_backward(grad, args[:4], state, dropout, causal, scale)
