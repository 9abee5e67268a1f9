"""Every layer, with an input. `make(value)` puts `value` in a float setting, if there is one."""

import jax.numpy as jnp

import jaxcnn as jc

IMAGES, SEQUENCES, ROWS = (4, 5, 6, 3), (4, 5, 3), (4, 6)


def _on(shape, **layers):
    return {
        name: (make if callable(make) else lambda _, made=make: made, shape)
        for name, make in layers.items()
    }


def _twice(m, x):
    return x + m.step(jnp.sin(m.step(x)))


def _look_up_signs(m, x):
    return (x[..., None] * m.table((x > 0).astype(int))).astype(x.dtype)


_PLAIN = "relu relu6 gelu silu hard_silu sigmoid hard_sigmoid tanh softmax log_softmax identity"

CATALOGUE = {
    **_on(ROWS, **{name: getattr(jc, name)() for name in _PLAIN.split()}),
    **_on(
        ROWS,
        dense=jc.dense(3, jc.tanh()),
        low_rank_dense=jc.low_rank_dense(4, 2),
        monarch_dense=jc.monarch_dense(4, 2),
        btt_dense=jc.btt_dense(4, 2),
        elementwise=jc.elementwise(jnp.sin),
        leaky_relu=jc.leaky_relu,
        prelu=jc.prelu,
        elu=jc.elu,
        dropout=jc.dropout,
        rescale=jc.rescale,
        layer_scale=jc.layer_scale,
        reshape=jc.reshape((2, -1)),
        cast=jc.cast(jnp.float32),
        layer=jc.layer(
            lambda p, x: x * p["gain"].astype(x.dtype), lambda key, x: {"gain": jnp.ones(())}
        ),
        select=jc.serial(jc.parallel(jc.relu(), jc.tanh(), merge=None), jc.select(1)),
        shared=jc.serial(
            jc.parallel(jc.relu(), jc.tanh(), merge=None), jc.shared(jc.dense(2)), jc.select(0)
        ),
    ),
    **_on(
        SEQUENCES,
        conv_1d=jc.conv(2, (3,), padding="causal", dilation=2),
        rnn=jc.rnn(2, reverse=True),
        lstm=jc.lstm(2),
        gru=jc.gru(2, last=True),
    ),
    **_on(
        IMAGES,
        conv=jc.conv(2, 3, stride=2, padding_mode="reflect"),
        depthwise_conv=jc.depthwise_conv(2, multiplier=2),
        conv_transpose=jc.conv_transpose(2, 3, stride=2),
        max_pool=jc.max_pool(2, ceil_mode=True),
        max_pool_overlapping=jc.max_pool(3, stride=2, padding=1),
        avg_pool=jc.avg_pool(3, stride=2, padding="same"),
        adaptive_avg_pool=jc.adaptive_avg_pool(2),
        global_avg_pool=jc.global_avg_pool(),
        global_max_pool=jc.global_max_pool(),
        upsample=jc.upsample(2, "linear"),
        pad=jc.pad(1),
        flatten=jc.flatten(),
        threshold_relu=jc.threshold_relu(),
        batch_norm=jc.batch_norm,
        layer_norm=jc.layer_norm,
        group_norm=lambda epsilon: jc.group_norm(1, epsilon),
        channel_dropout=jc.channel_dropout,
        drop_path=jc.drop_path,
        normalize=lambda value: jc.normalize(value, [1.0, 2.0, value]),
        random_flip=lambda value: jc.random_flip(probability=value),
        random_crop=jc.random_crop(1),
        random_affine=lambda value: jc.random_affine(rotate=90 * value, translate=value),
        random_erase=jc.random_erase,
        color_jitter=lambda value: jc.color_jitter(value, value, value, value),
        squeeze_excite=jc.squeeze_excite(2, activation=jc.silu()),
        attention=jc.serial(jc.dense(4), jc.attention(2)),
        pixel_shuffle=jc.pixel_shuffle((1, 3)),
        instance_norm=lambda epsilon: jc.instance_norm(epsilon, affine=True),
        spectral_norm=jc.spectral_norm(jc.dense(2)),
        embedding=jc.module(_look_up_signs, table=jc.embedding(2, 2)),
        random_resized_crop=lambda least: jc.random_resized_crop(4, scale=(least, 1)),
        trivial_augment=jc.trivial_augment(method="nearest"),
        resize=jc.resize((7, 4)),
        module=lambda rate: jc.module(_twice, step=jc.serial(jc.dense(3), jc.dropout(rate))),
        features=jc.serial(
            jc.features(jc.serial(a=jc.dense(2), b=jc.tanh()), ["a"]), jc.select("a")
        ),
        residual=jc.residual(jc.dense(3)),
        parallel=jc.parallel(jc.dense(2), jc.identity()),
        remat=lambda rate: jc.remat(jc.serial(jc.dense(2), jc.dropout(rate))),
        frozen=jc.frozen(jc.serial(jc.dense(2), jc.batch_norm())),
    ),
    **_on((4, 3, 3, 3, 2), conv_3d=jc.conv(2, (2, 2, 2), groups=2)),
}
