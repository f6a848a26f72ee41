from attest.broker import init_broker


def test_init_removes_the_half_made_store_of_a_killed_process(tmp_path):
    left = [".0123456789ab.partial", ".0123456789ab.partial-journal"]
    for name in [*left, ".notes.partial"]:
        (tmp_path / name).write_text("x")
    init_broker(tmp_path, simulation=None)
    assert [path.name for path in tmp_path.glob(".*")] == [".notes.partial"]
