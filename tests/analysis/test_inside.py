import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, blobs, linear_model, normal, run


def test_activations_are_unfused_at_any_depth_under_jit_and_vmap():
    block = jc.serial(jc.conv(2, 3), jc.relu(), jc.max_pool(2))
    model, x = jc.serial(body=jc.remat(jc.frozen(block)), head=jc.dense(1)), normal(2, 4, 4, 1)
    params, state = model.init(KEY, x)
    rectified = jax.nn.relu(run(jc.conv(2, 3), x, **state["body"]["conv_0"]))
    everything = jc.activations(model, params, state, x)
    assert_same(everything["body/relu_0"], rectified)
    assert_same(everything["body/max_pool_0"], run(jc.max_pool(2), rectified))
    assert_same(everything["head"], model.apply(params, state, x, jc.eval_mode())[0])
    probe = jax.jit(
        jax.vmap(lambda one: jc.activations(model, params, state, one[None], "body/relu_0")[0])
    )
    assert_close(probe(x), rectified)
    with pytest.raises(jc.LayerError, match="body/relu_0"):
        jc.activations(model, params, state, x, "body/relu0")


BY_HAND = jc.serial(maps=jc.identity(), pool=jc.global_avg_pool(), head=jc.dense(2, use_bias=False))
WEIGHTS = {"head": {"kernel": jnp.array([[4.0, 0], [-2, 1]])}}, {}
MAPS = jnp.array([[[[1.0, 1], [0, 3]], [[2, 0], [1, 4]]]])


def test_grad_cam_by_hand():
    # The first class weighs the two maps by 4/4 and -2/4, and the second by 0 and 1/4.
    assert jc.grad_cam(BY_HAND, *WEIGHTS, MAPS, "maps", 0, normalize=False).tolist() == [
        [[0.5, 0], [2, 0]]
    ]
    assert jc.grad_cam(BY_HAND, *WEIGHTS, MAPS).tolist() == [[[0.25, 0.75], [0, 1]]]
    each = jax.jit(jax.vmap(lambda label: jc.grad_cam(BY_HAND, *WEIGHTS, MAPS, classes=label)))(
        jnp.arange(2)
    )
    assert each[:, 0, 1].tolist() == [[1, 0], [0, 1]]
    for options, message in (
        ({"path": "pool"}, "feature maps"),
        ({"classes": 2}, "0 to 1"),
        ({"classes": -1}, "0 to 1"),
    ):
        with pytest.raises(ValueError, match=message):
            jc.grad_cam(BY_HAND, *WEIGHTS, MAPS, **options)


def test_saliency_by_hand():
    each = jax.jit(
        jax.vmap(lambda label: jc.saliency(BY_HAND, *WEIGHTS, MAPS.astype(jnp.uint8), label))
    )
    assert each(jnp.arange(2)).reshape(2, 4).tolist() == [[1] * 4, [0.25] * 4]


#: One pixel of evidence for "yes" and one for "no". The first sample says no, and the second yes.
EVIDENCE = np.float32([[[[1, 0], [0, 2]]], [[[2, 0], [0, 1]]]])
ONE, TWO = np.float32([[1], [-1]]), np.float32([[-1, 1], [1, -1]])
LOGIT = jc.dense(1, use_bias=False)
HEADS = {
    "one logit": (ONE, LOGIT, []),
    "no class axis": (ONE, LOGIT, [jc.layer(lambda params, x: x[:, 0])]),
    "sigmoid": (ONE, LOGIT, [jc.sigmoid(), jc.flatten()]),
    "the user's sigmoid": (ONE, LOGIT, [jc.elementwise(lambda x: (1 + jnp.tanh(x / 2)) / 2)]),
    "sigmoid inside dense": (ONE, jc.dense(1, use_bias=False, activation=jc.sigmoid()), []),
    "one of two heads": (
        ONE,
        LOGIT,
        [jc.parallel(a=jc.remat(jc.sigmoid()), b=jc.relu(), merge="dict"), jc.select("a")],
    ),
    "softmax": (TWO, jc.dense(2, use_bias=False), [jc.softmax()]),
    "log-softmax": (TWO, jc.dense(2, use_bias=False), [jc.log_softmax()]),
}


@pytest.mark.parametrize("name", HEADS)
def test_every_head_explains_the_predicted_or_asked_class_however_sure(name):
    kernel, head, after = HEADS[name]
    model = jc.serial(jc.relu(), jc.global_avg_pool(), end=jc.serial(head, *after))
    params = {"end": {"dense_0": {"kernel": kernel}}}
    for x in (EVIDENCE, 1000 * EVIDENCE):
        for classes, peaks in ((None, [1, 0]), (1, [0, 0]), (np.array([True, False]), [0, 1])):
            heat = jc.grad_cam(model, params, {}, x, classes=classes)
            assert heat[:, 0].tolist() == np.eye(2)[peaks].tolist()
            assert jc.saliency(model, params, {}, x, classes).ravel().tolist() == [0.5] * 4


@pytest.mark.parametrize("finish", [jax.nn.sigmoid, lambda logit: logit + 0.4])
def test_a_head_of_the_users_own_may_give_probabilities_or_logits(finish):
    head = jc.layer(lambda params, x: finish(x @ params["w"]), lambda key, x: {"w": ONE})
    model = jc.serial(jc.relu(), jc.global_avg_pool(), head=jc.frozen(head))
    # Both give between 0 and 0.5: "no" as a probability, and "yes" as a logit.
    x = np.float32([[[[1, 0], [0, 1.5]]]])
    expected = [0, 1] if finish is jax.nn.sigmoid else [1, 0]
    assert jc.grad_cam(model, *model.init(KEY, x), x).ravel().tolist() == expected


def test_pooled_probabilities_say_what_their_mean_says():
    model = jc.serial(maps=jc.identity(), pixels=jc.sigmoid(), pool=jc.global_avg_pool())
    x = np.float32([9, -1, -1, -1]).reshape(1, 2, 2, 1)  # A mean of 0.45, from a mean logit of 1.5
    assert jc.grad_cam(model, {}, {}, x, "maps").ravel().tolist() == [0, 1, 1, 1]


def test_per_pixel_scores_are_summed():
    model = jc.serial(jc.relu(), head=jc.dense(3, use_bias=False), out=jc.softmax())
    weights = {"head": {"kernel": np.float32([[3, 0, 1], [0, 2, -1]])}}, {}
    assert jc.saliency(model, *weights, EVIDENCE).tolist() == [[[3, 2]]] * 2
    assert jc.saliency(model, *weights, EVIDENCE, np.array([2, 0])).tolist() == [[[1, 1]], [[3, 0]]]
    assert jc.saliency(model, *weights, EVIDENCE[:1], np.array([[[2, 1]]])).tolist() == [[[1, 2]]]
    heat = jc.grad_cam(model, *weights, EVIDENCE, classes=2, normalize=False)
    assert heat.tolist() == [[[1, 0]], [[2, 0]]]
    with pytest.raises(ValueError, match=r"jc\.select"):
        jc.saliency(jc.parallel(jc.relu(), jc.relu(), merge=None), {}, {}, EVIDENCE)


def test_grad_cam_takes_the_maps_before_a_sliding_classifier():
    model, x = jc.models.vgg(2, depths=(1,), width=1, sliding=True), normal(1, 18, 18, 1)
    assert jax.eval_shape(lambda: jc.grad_cam(model, *model.init(KEY, x), x)).shape == (1, 9, 9)


def test_grad_cam_points_at_the_object():
    rng, labels = np.random.default_rng(0), np.arange(256) % 2
    x, centres = (
        rng.normal(0, 0.2, (256, 20, 20, 1)).astype(np.float32),
        rng.integers(3, 17, (256, 2)),
    )
    for image, label, (row, column) in zip(x, labels, centres, strict=True):
        image[
            (row, slice(column - 2, column + 3)) if label else (slice(row - 2, row + 3), column)
        ] += 2
    body = jc.serial(jc.conv(8, 3), jc.relu(), jc.conv(8, 3), jc.relu())
    model = jc.serial(body, jc.global_avg_pool(), jc.dense(2))
    found = jc.fit(model, optax.adam(0.02), (x, labels), key=KEY, epochs=15, batch_size=32)
    heat = jc.grad_cam(model, found.params, found.state, x, classes=labels)
    peaks = np.stack(np.unravel_index(heat.reshape(256, -1).argmax(1), (20, 20)), 1)
    assert (abs(peaks - centres).max(1) <= 3).mean() > 0.9


def texts(figure):
    figure.savefig(io.BytesIO())
    return [text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


@pytest.mark.parametrize(
    ("outputs", "labels"),
    [
        ([[-3.0], [3.0], [-1.0]], [0, 0, 1]),
        ([-3.0, 3.0, -1.0], [[0], [0], [1]]),
        ([[3.0, 0.0], [0.0, 3.0], [1.0, 0.0]], [[1, 0], [1, 0], [0, 1]]),
    ],
)
def test_mistakes_takes_a_single_logit_and_one_hot_labels(outputs, labels):
    figure = jc.plot.mistakes(np.zeros((3, 2, 2, 1)), outputs, labels, ["no", "yes"])
    assert [axes.get_title() for axes in figure.axes] == ["yes 95%\nis no", "no 73%\nis yes"]


def test_galleries_refuse_a_negative_count():
    images = np.zeros((2, 2, 2, 1))
    with pytest.raises(ValueError, match="most must be"):
        jc.plot.filters(images, most=-1)
    with pytest.raises(ValueError, match="most must be"):
        jc.plot.feature_maps(images[0], most=-1)
    with pytest.raises(ValueError, match="most must be"):
        jc.plot.mistakes(images, np.eye(2), [1, 0], most=-1)


def test_plots_show_the_right_things_and_keep_names_as_text():
    names, images = ["$\\oops$", "[b]", "_c"], blobs(4)[0]
    outputs, labels = np.array([[9, 0, 0], [0, 1, 0], [5, 0, 0], [0, 0, 1]]), np.array([0, 0, 1, 2])
    matrix = jc.plot.confusion_matrix(outputs, labels, names)
    assert matrix.axes[0].images[0].get_array().tolist() == [[0.5, 0.5, 0], [1, 0, 0], [0, 0, 1]]
    assert "\\$\\oops\\$" in texts(matrix)
    worst = jc.plot.mistakes(images, outputs, labels, names)
    assert [axes.get_title().split("\n")[1] for axes in worst.axes] == ["is [b]", "is \\$\\oops\\$"]
    assert "[b]" in texts(jc.plot.overlay(images[:3], normal(3, 2, 2), names))
    assert (
        len(jc.plot.filters(normal(3, 3, 3, 5)).axes)
        == len(jc.plot.feature_maps(normal(4, 4, 5)).axes)
        == 5
    )

    space = [
        {"lr": lr, "$name": name} for lr, name in zip([0.001, 0.1, np.inf], names, strict=True)
    ]
    found = jc.sweep(
        lambda lr, **_: (linear_model(), optax.sgd(lr)),
        space,
        blobs(),
        validation=blobs(),
        key=KEY,
        epochs=2,
    )
    assert any("[b]" in text for text in texts(jc.plot.curves(found)))
    assert "\\$name" in texts(jc.plot.scores(found))
    assert (
        jc.plot.curves(found.best).axes[0].lines[1].get_ydata().tolist()
        == found.best.history["val_loss"]
    )
    with pytest.raises(ValueError, match="2 class names for 3"):
        jc.plot.confusion_matrix(outputs, labels, names[:2])
    with pytest.raises(ValueError, match="one sample"):
        jc.plot.feature_maps(images)
