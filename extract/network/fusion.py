"""Rewriting a frozen network so that it computes the same thing in fewer passes over memory.

Batch norm is folded into the convolution before it. On the CPU, a convolution also takes over the
residual sum and the ReLU after it, and keeps its weights in oneDNN's own layout. These are the
operators that torch.compile emits, without its need for a C++ compiler. They are not public, and
a network may share memory in ways that its graph does not show, so callers check the result.
"""

import operator
from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse


class _OneDnnConvolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        c = convolution
        self.geometry = list(c.padding), list(c.stride), list(c.dilation), c.groups
        self.bias = None if c.bias is None else c.bias.detach()
        self.relu = relu
        self._weight = c.weight.detach()
        self._packed: Tensor | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        ops = torch.ops.mkldnn
        if self._packed is None:  # The best layout depends on the input's shape.
            self._packed = ops._reorder_convolution_weight(self._weight, *self.geometry, x.shape)
        common = self._packed, self.bias, *self.geometry
        if residual is None:
            result = ops._convolution_pointwise(x, *common, "relu" if self.relu else "none", [], "")
        else:  # The sum overwrites the residual.
            after: tuple[object, ...] = "add", 1.0, "relu" if self.relu else None, [], ""
            result = ops._convolution_pointwise_.binary(residual, x, *common, *after)
        return cast(Tensor, result)


def _module(network: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    return network.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def fold_batch_norm(network: nn.Module) -> fx.GraphModule:
    folded = fuse(network)
    assert isinstance(folded, fx.GraphModule)
    for node in list(folded.graph.nodes):
        if type(_module(folded, node)) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            folded.graph.erase_node(node)
    folded.recompile()
    return folded


def fuse_for_cpu(network: fx.GraphModule) -> fx.GraphModule:
    """Changes `network` in place."""
    graph = network.graph
    for number, node in enumerate(list(graph.nodes)):
        convolution = _module(network, node)
        if type(convolution) is not nn.Conv2d or isinstance(convolution.padding, str):
            continue
        if convolution.padding_mode != "zeros":
            continue
        chain, inputs = [node], [node.args[0]]
        user = _only_user(node)
        if user and user.target is operator.add and not user.kwargs:
            others = [a for a in user.all_input_nodes if a is not node]
            # The other term is overwritten, so nothing may read it later.
            if others and others[0] is not inputs[0] and all(u <= user for u in others[0].users):
                chain.append(user)
                inputs += others
                user = _only_user(user)
        relu = type(_module(network, user)) is nn.ReLU
        if user and relu:
            chain.append(user)
        network.add_submodule(f"fused_{number}", _OneDnnConvolution(convolution, relu))
        with graph.inserting_after(chain[-1]):
            chain[-1].replace_all_uses_with(graph.call_module(f"fused_{number}", tuple(inputs)))
        for replaced in reversed(chain):
            graph.erase_node(replaced)
    network.delete_all_unused_submodules()
    network.recompile()
    return network
