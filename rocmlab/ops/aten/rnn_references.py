"""Plain-torch definitions of the kernels of recurrent layers and cells, with those kernels' arguments.

Repro scripts print them. In float64 on the CPU, `torch.lstm` and its kin are loops of plain operations.
"""

from __future__ import annotations

from typing import Any, Callable

from rocmlab.ops.core.lazy import torch


def recurrent(x: Any, weights: Any, per_layer: int, hx: Any, cx: Any, mode: int, *settings: Any) -> Any:
    """Return the output and the last states. `settings` are a vendor's kernel's, from `num_layers` on."""
    layers, batch_first, dropout, train, bidirectional, batch_sizes = settings[:6]
    # Every library numbers its modes so.
    function: Any = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    state = hx if cx is None else (hx, cx)
    options = (state, weights, per_layer >= 4, layers, dropout, train, bidirectional)
    results = (
        function(x, torch.tensor(batch_sizes), *options)
        if batch_sizes
        else function(x, *options, batch_first)
    )
    return [*results, None][:3]


def recurrent_gradients(forward: Any, inputs: Any, output: Any, grads: Any) -> Any:
    """Return the gradient of each input, once `output` is seen to be their result.

    What the forward kernel has saved is in its own layout, so it is computed anew.
    """
    leaves = [t if t is None else t.detach().requires_grad_() for t in inputs]
    results = forward(*leaves)
    if (results[0] - output).norm() > 0.1 * output.norm():
        raise ValueError("its `output` is not the result of its input and weights")
    total: Any = sum(
        (y * grad).sum() for y, grad in zip(results, grads) if y is not None and grad is not None
    )
    found = iter(torch.autograd.grad(total, [t for t in leaves if t is not None], materialize_grads=True))
    return [t if t is None else next(found) for t in leaves]


def miopen_rnn(x: Any, weights: Any, per_layer: int, hx: Any, cx: Any, mode: int, *rest: Any) -> Any:
    """Stand for MIOpen's kernel. `rest` starts with the hidden size."""
    return recurrent(x, weights, per_layer, hx, cx, mode, *rest[1:])


def cudnn_rnn(x: Any, weights: Any, per_layer: int, flat_weights: Any, *rest: Any) -> Any:
    """Stand for cuDNN's kernel. `rest` is the states, the mode, two sizes and the settings."""
    return recurrent(x, weights, per_layer, *rest[:3], *rest[5:])


def vendor_rnn_backward(x: Any, weights: Any, per_layer: int, flat_weights: Any, *rest: Any) -> Any:
    """Stand for either library's backward kernel.

    `rest` is the states, the output, three gradients, the mode, the sizes, the settings and the mask.
    """
    hx, cx, output, mode, settings, wanted = *rest[:3], rest[6], rest[-9:], rest[-1]
    grads = recurrent_gradients(
        lambda x, hx, cx, *weights: recurrent(x, weights, per_layer, hx, cx, mode, *settings),
        (x, hx, cx, *weights),
        output,
        rest[3:6],
    )
    return [
        *(grad if asked else None for grad, asked in zip(grads[:3], wanted)),
        grads[3:] if wanted[3] else [],
    ]


def onednn_layer(x: Any, weights: Any, hx: Any, cx: Any, reverse: bool) -> Any:
    """Return the output and the last states of one direction of one LSTM layer."""
    x = x.flip(0) if reverse else x
    y, hy, cy = recurrent(x, weights, len(weights), hx[None], cx[None], 2, 1, False, 0.0, False, False, [])
    return [y.flip(0) if reverse else y, hy[0], cy[0]]


def mkldnn_rnn_layer(x: Any, *rest: Any) -> Any:
    """Stand for oneDNN's kernel. `rest` is two weights, two biases, the states and the settings."""
    has_biases = rest[11]
    return onednn_layer(x, rest[: 4 if has_biases else 2], *rest[4:7])


def mkldnn_rnn_layer_backward(x: Any, *rest: Any) -> Any:
    """Stand for its backward kernel. After the states, `rest` has the results and their gradients."""
    reverse, has_biases = rest[12], rest[16]
    return recurrent_gradients(
        lambda x, *t: onednn_layer(x, t[: 4 if has_biases else 2], t[4], t[5], reverse),
        (x, *rest[:2], *(rest[2:4] if has_biases else (None, None)), *rest[4:6]),
        rest[6],
        rest[9:12],
    )


def lstm_cell(from_input: Any, from_hidden: Any, cx: Any, *biases: Any) -> Any:
    """Stand for the fused cell. Its third result has the four gates, for the backward pass."""
    gates = (from_input + from_hidden + sum(bias for bias in biases if bias is not None)).chunk(4, 1)
    enter, keep, new, leave = gates[0].sigmoid(), gates[1].sigmoid(), gates[2].tanh(), gates[3].sigmoid()
    cy = keep * cx + enter * new
    return [leave * cy.tanh(), cy, torch.cat((enter, keep, new, leave), 1)]


def lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Any, cy: Any, gates: Any, has_bias: bool) -> Any:
    """Return the gradients of the gates, of the earlier cell state and of a bias."""
    enter, keep, new, leave = gates.chunk(4, 1)
    grad_hy, grad_cy = (0 if grad is None else grad for grad in (grad_hy, grad_cy))
    pull = grad_hy * leave * (1 - cy.tanh().square()) + grad_cy
    slopes = (new * enter * (1 - enter), cx * keep * (1 - keep), enter * (1 - new.square()))
    grads = torch.cat((*(pull * slope for slope in slopes), grad_hy * cy.tanh() * leave * (1 - leave)), 1)
    return [grads, pull * keep, grads.sum(0) if has_bias else None]


def gru_cell(from_input: Any, from_hidden: Any, hx: Any, input_bias: Any = None, bias: Any = None) -> Any:
    """Stand for the fused cell. Its second result is what the backward pass needs."""
    x = (from_input if input_bias is None else from_input + input_bias).chunk(3, 1)
    h = (from_hidden if bias is None else from_hidden + bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return [new + keep * (hx - new), torch.cat((reset, keep, new, hx, h[2]), 1)]


def gru_cell_backward(grad: Any, saved: Any, has_bias: bool) -> Any:
    """Return the gradients of both sets of gates, of the earlier state and of both biases."""
    reset, keep, new, hx, from_hidden = saved.chunk(5, 1)
    pull = grad * (1 - keep) * (1 - new.square())
    shared = (pull * from_hidden * reset * (1 - reset), grad * (hx - new) * keep * (1 - keep))
    both = [torch.cat((*shared, pull), 1), torch.cat((*shared, pull * reset), 1)]
    return [*both, grad * keep, *(grads.sum(0) if has_bias else None for grads in both)]


# By the name of the ATen operator. These compute whole layers, and their backward kernels read a workspace.
LAYER_REFERENCES: dict[str, Callable[..., Any]] = {
    "_cudnn_rnn": cudnn_rnn,
    "miopen_rnn": miopen_rnn,
    "mkldnn_rnn_layer": mkldnn_rnn_layer,
    "_cudnn_rnn_backward": vendor_rnn_backward,
    "miopen_rnn_backward": vendor_rnn_backward,
    "mkldnn_rnn_layer_backward": mkldnn_rnn_layer_backward,
}
CELL_REFERENCES: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
}
