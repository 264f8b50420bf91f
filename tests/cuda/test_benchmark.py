from benchmarks import gpu


def test_the_gpu_benchmark_runs_through_on_a_tiny_shape_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "NEW_TOKENS", 8)
    weights = gpu.save_random_model(tmp_path, (300, 64, 96, 2, 2, 1, True), "cpu")
    assert weights == 2 * (300 * 64 + 2 * (64 * (64 + 32 + 32 + 64 + 3 * 96) + 2 * 64) + 64)
    rows = dict(gpu.measure(tmp_path, weights, "cpu", 3.0, {"transformers": {}}))
    assert rows["Logits of 32 rows, bitwise against 1"] == "True"
    assert rows["Ids against plain decoding"].startswith("True")
    assert rows["A forced round with one head call, against a plain step"].endswith("32 rows")
