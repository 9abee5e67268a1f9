import dataclasses

import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import assert_close, normal

DENSE = jc.serial(jc.flatten(), jc.dense(1, use_bias=False))


def test_rows_after_a_flatten_are_reordered():
    params, _ = jc.models.from_torch(DENSE, (1, 1, 2, 2), {"0.weight": np.arange(4.0)[None]})
    assert params["dense_0"]["kernel"].ravel().tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "layers.*dense_0"),
        ({"a.weight": normal(1, 4), "b.weight": normal(1, 1)}, r"modules \['b'\]"),
        ({"a.weight": normal(1, 4), "a.bias": normal(1)}, "left over"),
        ({"a.weight": normal(1, 5)}, r"must be \(4, 1\)"),
        ({"a.other": normal(1, 4)}, "no weight"),
    ],
)
def test_anything_unmatched_is_an_error(tensors, message):
    with pytest.raises(ValueError, match=message):
        jc.models.from_torch(DENSE, (1, 1, 2, 2), tensors)


def test_numbered_modules_go_in_numeric_order():
    model, tensors = (
        jc.serial(*[jc.dense(1, use_bias=False)] * 2),
        {"10.weight": np.full((1, 1), 10), "2.weight": np.full((1, 1), 2)},
    )
    assert jc.models.from_torch(model, (1, 1), tensors)[0]["dense_0"]["kernel"].item() == 2
    assert (
        jc.models.from_torch(model, (1, 1), tensors, ["10", "2"])[0]["dense_0"]["kernel"].item()
        == 10
    )


def test_a_real_network_gives_pytorchs_outputs():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    pairs = [
        (
            nn.Conv2d(3, 4, (3, 2), 2, 1, padding_mode="reflect"),
            jc.conv(4, (3, 2), stride=2, padding=1, padding_mode="reflect"),
        ),
        (nn.BatchNorm2d(4), jc.frozen(jc.batch_norm())),
        (
            nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
            jc.conv_transpose(6, 3, stride=2, padding=1, output_padding=1, groups=2),
        ),
        (nn.GroupNorm(2, 6), jc.group_norm(2)),
        (nn.PReLU(6), jc.prelu()),
        (
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            jc.max_pool(3, stride=2, padding=1, ceil_mode=True),
        ),
        (nn.Upsample(scale_factor=2, mode="bilinear"), jc.upsample(2, "linear")),
        (
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            jc.avg_pool(3, stride=2, padding=1, ceil_mode=True, count_padding=True),
        ),
        (nn.AdaptiveAvgPool2d((3, 2)), jc.adaptive_avg_pool((3, 2))),
        (nn.Flatten(), jc.flatten()),
        (nn.BatchNorm1d(36), jc.batch_norm()),
        (nn.Linear(36, 5), jc.dense(5)),
        (nn.GELU(), jc.gelu()),
        (nn.LayerNorm(5), jc.layer_norm()),
    ]
    theirs, ours, x = (
        nn.Sequential(*(t for t, _ in pairs)).eval(),
        jc.serial(*(j for _, j in pairs)),
        normal(2, 9, 11, 3),
    )
    for seed, (name, tensor) in enumerate(theirs.state_dict().items()):
        if tensor.ndim == 1:
            tensor += torch.tensor(abs(normal(len(tensor), seed=seed))) * ("num" not in name) / 4
    got = jc.predict(ours, *jc.models.from_torch(ours, x, theirs.state_dict()), x)
    assert_close(got, theirs(torch.tensor(x).movedim(-1, 1)).detach().numpy(), 1e-4)

    for kind in ("rnn", "lstm", "gru"):
        theirs, ours = (
            getattr(nn, kind.upper())(3, 4, 2, batch_first=True),
            jc.serial(*[getattr(jc, kind)(4)] * 2),
        )
        got = jc.predict(ours, *jc.models.from_torch(ours, x[0], theirs.state_dict()), x[0])
        assert_close(got, theirs(torch.tensor(x[0]))[0].detach().numpy())


def test_an_order_that_cannot_be_followed_is_refused():
    own_flatten = jc.layer(lambda params, x: x.reshape(len(x), -1))
    flip, tensors = jc.layer(lambda params, x: x[:, ::-1]), {"0.weight": np.arange(4.0)[None]}
    for layers in ([own_flatten], [jc.flatten(), flip], [jc.reshape((4,))]):
        with pytest.raises(ValueError, match=r"order .*cannot"):
            jc.models.from_torch(jc.serial(*layers, jc.dense(1)), (1, 1, 2, 2), tensors)
    misnamed = dataclasses.replace(jc.relu(), kind="reshape")
    model = jc.serial(jc.flatten(), misnamed, jc.dense(1, use_bias=False))
    params, _ = jc.models.from_torch(model, (1, 1, 2, 2), tensors)
    assert params["dense_0"]["kernel"].ravel().tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("first", "order"), [(jc.identity(), [0, 1, 2, 3]), (jc.max_pool((1,)), [0, 2, 1, 3])]
)
def test_a_sequence_is_reordered_only_after_a_window(first, order):
    model = jc.serial(first, **DENSE.children)
    params, _ = jc.models.from_torch(model, (1, 2, 2), {"0.weight": np.arange(4.0)[None]})
    assert params["dense_0"]["kernel"].ravel().tolist() == order
