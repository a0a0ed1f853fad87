"""Sleep mode and reloading in a real engine, whose CUDA graphs hold the addresses of our packed weights."""

import checkpoints


def test_captured_graphs_follow_the_weights_through_sleep_and_reloads(engines, tmp_path):
    for name in ("old", "new"):
        checkpoints.qwen(tmp_path / name)
    scores = engines("wake.py", tmp_path, "tilehone")["tilehone"]
    assert scores["calls"] > 0
    assert scores["old"] == scores["old, after sleep"] == scores["old, after deep sleep"]
    assert scores["new"] == scores["new, after deep sleep"] != scores["old"]
