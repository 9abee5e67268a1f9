"""Weights pass to PyTorch and back unchanged, and give the same outputs there."""

import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import assert_close, assert_same, normal
from tests.models.timm_folder import write_timm_folder
from tests.saving.common import any_weights


def test_it_undoes_from_torch(tmp_path, monkeypatch):
    tensors = dict(sorted(write_timm_folder(tmp_path, monkeypatch).items()))
    base = jc.models.pretrained(tmp_path)
    like = {name: np.zeros_like(tensor, np.float16) for name, tensor in tensors.items()}
    like["bn1.num_batches_tracked"] = tensors["bn1.num_batches_tracked"] = np.array(7)
    assert_same(
        jc.models.to_torch(base.model, (1, 8, 8, 3), base.params, base.state, like), tensors
    )
    assert not like["fc.bias"].any()


def test_columns_after_a_flatten_are_reordered():
    model, like = jc.serial(jc.flatten(), jc.dense(1, use_bias=False)), {"weight": np.ones((1, 6))}
    params = {"dense_0": {"kernel": np.arange(6.0)[:, None]}}
    found = jc.models.to_torch(model, (1, 1, 3, 2), params, {}, like)
    assert found["weight"].tolist() == [[0, 2, 4, 1, 3, 5]]


def test_two_biases_add_up_to_ours():
    like = {
        f"{kind}_{of}_l0": np.ones((1, 1)) for kind in ("weight", "bias") for of in ("ih", "hh")
    }
    like |= {"bias_ih_l0": np.ones(1), "bias_hh_l0": np.ones(1)}
    params, state = any_weights(jc.rnn(1), (1, 1, 1))
    found = jc.models.to_torch(jc.rnn(1), (1, 1, 1), params, state, like)
    assert_same((found["bias_ih_l0"], found["bias_hh_l0"]), (params["bias"], np.float32([0])))


def test_what_does_not_fit_is_refused():
    def convert(slopes, like):
        return jc.models.to_torch(jc.prelu(), (1, 2), {"slope": np.float32(slopes)}, {}, like)

    assert convert([0.5, 0.5], {"a.weight": np.ones(1)})["a.weight"].tolist() == [0.5]
    with pytest.raises(ValueError, match=r"'a'.*one slope for all channels"):
        convert([0.5, 1], {"a.weight": np.ones(1)})
    with pytest.raises(ValueError, match="weights do not fit the model"):
        convert([1, 2, 3], {"a.weight": np.ones(2)})
    with pytest.raises(ValueError, match=r"modules \['b'\] have nothing"):
        convert([1, 2], {"a.weight": np.ones(2), "b.weight": np.ones(3)})


def images(nn):
    pairs = [
        (nn.Conv2d(3, 4, (3, 2), bias=False), jc.conv(4, (3, 2), padding=0, use_bias=False)),
        (nn.BatchNorm2d(4), jc.frozen(jc.batch_norm())),
        (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), jc.conv_transpose(6, 2, stride=2, groups=2)),
        (nn.PReLU(6), jc.prelu()),
        (nn.utils.parametrizations.spectral_norm(nn.Conv2d(6, 2, 3)), spectral(2)),
        (nn.utils.spectral_norm(nn.Conv2d(2, 2, 3)), spectral(2)),
        (nn.InstanceNorm2d(2, affine=True), jc.instance_norm(affine=True)),
        (nn.Flatten(), jc.flatten()),
        (nn.BatchNorm1d(16), jc.batch_norm()),
        (nn.Linear(16, 5), jc.dense(5)),
    ]
    theirs, ours = nn.Sequential(*(t for t, _ in pairs)), jc.serial(*(j for _, j in pairs))
    return theirs, ours, normal(2, 5, 5, 3), lambda x: theirs(x.movedim(-1, 1))


def spectral(features):
    return jc.spectral_norm(jc.conv(features, 3, padding="valid"))


def recurrent(kind):
    def build(nn):
        theirs = getattr(nn, kind.upper())(3, 4, 2, batch_first=True, bidirectional=True)
        both = jc.parallel(getattr(jc, kind)(4), getattr(jc, kind)(4, reverse=True))
        return theirs, jc.serial(both, both), normal(2, 5, 3), lambda x: theirs(x)[0]

    return build


def tokens(nn):
    theirs = nn.ModuleDict(
        {"a": nn.Embedding(7, 4), "b": nn.MultiheadAttention(4, 2, batch_first=True)}
    )
    x = np.arange(6).reshape(2, 3)
    ours = jc.serial(jc.embedding(7, 4), jc.attention(2))
    return theirs, ours, x, lambda x: theirs.b(*[theirs.a(x)] * 3)[0]


def alphabetical(nn):
    # In alphabetical order, which counts only in a dict of PyTorch's own.
    theirs = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in "ab"})
    ours = jc.serial(*[jc.dense(3, use_bias=False)] * 2)
    return theirs, ours, normal(2, 3), lambda x: theirs.b(theirs.a(x))


NETWORKS = {"images": images, "tokens": tokens, "alphabetical": alphabetical}
NETWORKS |= {kind: recurrent(kind) for kind in ("rnn", "lstm", "gru")}


@pytest.mark.parametrize("name", NETWORKS)
def test_pytorch_loads_them_strictly_and_agrees(name):
    torch = pytest.importorskip("torch")
    theirs, ours, x, forward = NETWORKS[name](torch.nn)
    weights = any_weights(ours, x)
    arrays = jc.models.to_torch(ours, x, *weights, theirs.state_dict())
    theirs.eval().load_state_dict({k: torch.from_numpy(a) for k, a in arrays.items()}, strict=True)
    assert_close(jc.predict(ours, *weights, x), forward(torch.tensor(x)).detach().numpy(), 1e-4)
    assert_same(jc.models.from_torch(ours, x, arrays), weights)
    assert_same(jc.models.from_torch(ours, x, theirs.state_dict()), weights)
