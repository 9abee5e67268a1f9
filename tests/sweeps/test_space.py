import jaxcnn as jc


def test_random_search_is_seeded_and_in_range():
    settings = {"lr": jc.log_uniform(1e-4, 1), "rate": jc.uniform(0.2, 0.4)}
    space = jc.random_search(400, **settings)
    more = jc.random_search(500, width=jc.choice([8, 16]), **settings)
    assert [config["lr"] for config in more[:400]] == [config["lr"] for config in space]
    assert space != jc.random_search(400, 1, **settings)
    assert 160 < sum(config["lr"] < 1e-2 for config in space) < 240
    assert all(0.2 <= config["rate"] <= 0.4 and 1e-4 <= config["lr"] <= 1 for config in space)
