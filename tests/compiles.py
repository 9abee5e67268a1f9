import contextlib

import jax


@contextlib.contextmanager
def counting_compiles():
    """Give a list that gains an entry whenever XLA compiles."""
    compiles = []

    def listen(event, *_, **__):
        if "backend_compile" in event:
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
