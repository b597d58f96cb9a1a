"""What the compiled peer moves, by the schedule that Inductor makes for it. No code is generated or run.

It rests on private parts of torch 2.14, and on the CPU's fusion rules, which a GPU's may beat or miss.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn


class _Scheduled(BaseException):
    """Ends the call once both passes are counted. Dynamo would wrap an ordinary exception."""


def _schedule(graph: torch.fx.GraphModule, inputs: list[Any], is_backward: bool) -> tuple[int, int]:
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    compile_fx.record_original_output_strides(graph)
    with V.set_fake_mode(fake_mode), DebugContext():
        lowered = GraphLowering(graph, inputs, fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            lowered.run(*inputs)
            lowered.init_wrapper_code()
            lowered._update_scheduler()
            moved, nodes, _ = lowered.count_bytes()
    return len(nodes), int(moved)


def count_compiled(loss: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[int, int]:
    """The launches and the bytes of a forward and a backward pass of `loss` under bfloat16 autocast."""
    from functorch.compile import make_boxed_func
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch._inductor.compile_fx import compile_fx

    passes: list[tuple[int, int]] = []

    def note(graph: torch.fx.GraphModule, examples: list[Any], is_backward: bool = False, **_: Any) -> Any:
        passes.append(_schedule(graph, examples, is_backward))
        return make_boxed_func(graph.forward)

    def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
        compile_fx(graph, examples, inner_compile=note)  # type: ignore[arg-type]
        raise _Scheduled

    with (
        inductor_config.patch(force_disable_caches=True),
        autograd_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        torch.autocast("cpu", torch.bfloat16),
        suppress(_Scheduled),
    ):
        torch.compile(loss, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    torch.compiler.reset()
    (forward_launches, forward_bytes), (backward_launches, backward_bytes) = passes
    return forward_launches + backward_launches, forward_bytes + backward_bytes
