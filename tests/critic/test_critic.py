import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastbin.errors import FastbinError
from fastbin.ops.backend import use_backend
from fastbin.ops.critic import contrastive_loss
from tests.critic import formulas

FORMS = ["nce", "softmax"]
both_forms = pytest.mark.parametrize("form", FORMS)


def embeddings(device, groups=(2,), batch=9, keys=40, features=24):
    shapes = [(*groups, count, features) for count in (batch, batch, keys)]
    return [F.normalize(torch.randn(shape), dim=-1).to(device) for shape in shapes]


def classes(device, batch, keys, count=3):
    return torch.randint(count, (batch,)).to(device), torch.randint(count, (keys,)).to(device)


def results(loss, tensors, dtype=torch.float32, key_gradient=True, **options):
    """The losses, then the gradients of an unevenly weighted sum of them."""
    wanted = (True, True, key_gradient)
    leaves = [t.detach().to(dtype).requires_grad_(w) for t, w in zip(tensors, wanted, strict=True)]
    losses = loss(*leaves, **options)
    weights = torch.linspace(-1, 2, losses.numel(), dtype=torch.float32, device=losses.device)
    gradients = torch.autograd.grad(losses, leaves[: sum(wanted)], weights.view_as(losses).to(losses.dtype))
    return [result.detach().double() for result in (losses, *gradients)]


def assert_matches_formula(tensors, loss=contrastive_loss, **options):
    expected = results(formulas.critic, tensors, torch.float64, **options)
    for actual, exact in zip(results(loss, tensors, **options), expected, strict=True):
        largest = max([1, *exact.abs().flatten().tolist()])
        torch.testing.assert_close(actual, exact, rtol=1e-5, atol=1e-5 * largest)


@given(
    groups=st.sampled_from([(), (1,), (3,), (2, 2)]),
    batch=st.integers(1, 40),
    keys=st.integers(1, 90),
    features=st.sampled_from([1, 3, 16, 33, 128, 200]),
    form=st.sampled_from(FORMS),
    masked=st.booleans(),
    drawn=st.booleans(),
    key_gradient=st.booleans(),
)
def test_any_shape_matches_the_formula(device, groups, batch, keys, features, form, masked, drawn, key_gradient):
    torch.manual_seed(0)
    tensors = embeddings(device, groups, batch, keys, features)
    options = {
        "ids": classes(device, batch, keys) if masked else None,
        "rows": torch.randint(keys, (keys // 2 + 1,)).to(device) if drawn else None,
    }
    for backend in ("torch", "triton"):
        with use_backend(backend):
            assert_matches_formula(
                tensors, temperature=0.2, form=form, log_partition=0.4, key_gradient=key_gradient, **options
            )


@both_forms
@pytest.mark.parametrize(("batch", "keys"), [(5, 800), (530, 7)], ids=["many keys", "many anchors"])
def test_split_streams_merge(backend, device, form, batch, keys):
    anchor_ids, key_ids = classes(device, batch, keys, count=2)
    ids = anchor_ids, key_ids.sort().values  # some spans hold nothing but an anchor's own class
    assert_matches_formula(embeddings(device, (2,), batch, keys), temperature=0.1, form=form, ids=ids)


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_kernels_err_no_more_than_twice_pytorch(device, form, dtype):
    tensors = embeddings(device, (), 32, 2048, 128)
    options = {"temperature": 0.1, "form": form, "ids": classes(device, 32, 2048, 10)}
    exact = results(formulas.critic, tensors, torch.float64, **options)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        with use_backend("triton"):
            kernels = results(contrastive_loss, tensors, **options)
        with use_backend("torch"):
            pytorch = results(contrastive_loss, tensors, **options)
    for ours, theirs, truth in zip(kernels, pytorch, exact, strict=True):
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


def test_tiny_terms_survive_half_precision(backend, device):
    anchors, positives, keys = embeddings(device, (), 4, 600, 32)
    tensors = anchors, 0 * positives, keys  # leaves only the negatives' share of the gradient
    options = {"temperature": 1.0, "form": "nce", "log_partition": 11.0, "key_gradient": False}
    with torch.autocast(device.type, torch.float16):
        actual = results(contrastive_loss, tensors, **options)[1]
    exact = results(formulas.critic, tensors, torch.float64, **options)[1]
    assert (actual - exact).norm() < 2e-3 * exact.norm()


@both_forms
def test_scores_past_the_range_of_exp(backend, device, form):
    tensors = embeddings(device, features=4)
    expected = results(formulas.critic, tensors, torch.float64, temperature=0.005, form=form)
    actual = results(contrastive_loss, tensors, temperature=0.005, form=form)
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() < 1e-4 * exact.norm()


@both_forms
@pytest.mark.parametrize("keys", [0, 5])
def test_an_anchor_without_negatives(backend, device, form, keys):
    ids = classes(device, 9, keys, count=1)
    assert_matches_formula(embeddings(device, keys=keys), temperature=0.1, form=form, ids=ids)


@both_forms
def test_a_nan_key_reaches_the_loss(backend, device, form):
    anchors, positives, keys = embeddings(device)
    keys[:, 3, 0] = torch.nan
    assert contrastive_loss(anchors, positives, keys, temperature=0.1, form=form).isnan().all()


def test_in_batch_softmax_is_simclr(backend, device):
    views = embeddings(device, (), 12)[0].requires_grad_()
    sample = torch.arange(6, device=device).repeat(2)
    loss = contrastive_loss(views, views.roll(6, 0), views, temperature=0.5, ids=(sample, sample)).mean()
    logits = (views @ views.T / 0.5).masked_fill(torch.eye(12, device=device).bool(), -torch.inf)
    expected = F.cross_entropy(logits, torch.arange(12, device=device).roll(6))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, views), torch.autograd.grad(expected, views))


@both_forms
def test_strided_inputs(backend, device, form):
    tensors = [tensor.mT.contiguous().mT for tensor in embeddings(device)]
    ids = tuple(each[::2] for each in classes(device, 18, 80))
    rows = torch.arange(40, device=device)[::3]
    assert_matches_formula(tensors, temperature=0.2, form=form, ids=ids)
    assert_matches_formula(tensors, temperature=0.2, form=form, ids=ids, rows=rows, key_gradient=False)


def test_a_bank_may_be_overwritten_before_backward(backend, device):
    anchors, positives, bank = embeddings(device)
    expected = formulas.critic(anchors.requires_grad_(), positives, bank.clone(), temperature=0.1, form="nce")
    losses = contrastive_loss(anchors, positives, bank, temperature=0.1, form="nce")
    bank.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), anchors) for each in (losses, expected)))


def test_bank_rows_past_two_billion_elements(device):
    anchors, positives, keys = (tensor.half() for tensor in embeddings(device, (2,), 4, 3, 128))
    size = 2**23 + 8
    bank = torch.empty(2, size, 128, dtype=torch.float16, device=device)  # untouched pages cost nothing
    rows = torch.tensor([0, size - 2, size - 1], device=device)
    bank[:, rows] = keys
    with use_backend("triton"):
        drawn = contrastive_loss(anchors, positives, bank, temperature=0.1, rows=rows)
        assert torch.equal(drawn, contrastive_loss(anchors, positives, keys, temperature=0.1))


@both_forms
def test_kernels_make_no_anchors_by_keys_tensor(form):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, *(tensor.numel() for tensor in tree_leaves(result)))
            return result

    tensors = [torch.empty(count, 128, device="meta", requires_grad=True) for count in (4096, 4096, 65536)]
    ids = classes("meta", 4096, 65536)
    with use_backend("triton"), Largest() as largest:
        contrastive_loss(*tensors, temperature=0.1, form=form, ids=ids).sum().backward()
    assert largest.elements == 65536 * 128


@both_forms
def test_compiles_as_one_graph(backend, device, form):
    torch.compiler.reset()
    compiled = torch.compile(contrastive_loss, fullgraph=True, backend="aot_eager")
    ids = classes(device, 9, 40)
    assert_matches_formula(embeddings(device), compiled, temperature=0.2, form=form, ids=ids)


def test_ops_keep_their_contracts(device):
    anchors, positives, keys = embeddings(device)
    ids, options = classes(device, 9, 40), (5.0, True, torch.float32)
    torch.library.opcheck(torch.ops.fastbin.critic_forward, (anchors, positives, keys, None, *ids, 0.3, *options))
    gradient, shift = torch.randn(2, 2, 9, device=device)
    torch.library.opcheck(torch.ops.fastbin.critic_key_gradient, (gradient, anchors, keys, shift, *ids, *options))


@pytest.mark.gpu
@both_forms
def test_graph_replay_follows_its_inputs(device, form):
    tensors = embeddings(device, batch=256, keys=4096, features=128)
    options = {"temperature": 0.1, "form": form, "ids": classes(device, 256, 4096)}
    results(contrastive_loss, tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results(contrastive_loss, tensors, **options)
    tensors[2].neg_()
    graph.replay()
    torch.testing.assert_close(replayed, results(contrastive_loss, tensors, **options), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"form": "sofmax"}, "Nearest: softmax"),
        ({"temperature": 0.0}, "must be positive"),
        ({"keys": torch.zeros(2, 40, 23)}, r"\(2, 40, 23\)"),
        ({"positives": torch.zeros(2, 8, 24)}, r"\(2, 8, 24\)"),
        ({"ids": (torch.zeros(9), torch.zeros(39))}, "9 anchors and 40 keys"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("anchors", "positives", "keys"), embeddings("cpu"), strict=True), temperature=0.1)
    with pytest.raises(FastbinError, match=message):
        contrastive_loss(**arguments | change)


def test_kernels_refuse_features_past_their_limit(device):
    with use_backend("triton"), pytest.raises(FastbinError, match="up to 512 features"):
        contrastive_loss(*embeddings(device, features=513), temperature=0.1)


def test_a_second_derivative_is_refused(backend, device):
    anchors, positives, keys = embeddings(device)
    losses = contrastive_loss(anchors.requires_grad_(), positives, keys, temperature=0.1)
    with pytest.raises(FastbinError, match="no second derivative"):
        torch.autograd.grad(losses.sum(), anchors, create_graph=True)
