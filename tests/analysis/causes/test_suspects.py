"""Which line is named where nothing between two values of a port could be matched."""

import pytest
import torch
import torch.nn.functional as F
from pairs import compare, data

TOKENS, HEADS, HEAD = 12, 3, 8
WIDTH = HEADS * HEAD
FUSED, OUT, TABLE = data(3 * WIDTH, WIDTH, seed=1, scale=0.2), data(WIDTH, WIDTH, seed=2, scale=0.2), data(50, WIDTH)
IDS = torch.tensor([3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 32, 38])


def check(report, fault, title="", is_certain=None):
    if fault is None:
        assert report.verdict in ("identical", "rounding"), report
        assert {finding.cause for finding in report.findings} <= {"rounding"}, report
        return
    first = report.findings[0]
    marks = [side.site.frames[0].source.partition("# culprit: ")[2].split() for side in (first, *first.sides)]
    assert any(fault in each for each in marks), report
    assert title in first.title and is_certain in (None, first.is_certain), report


def reference(ids):
    q, k, v = F.linear(F.embedding(ids, TABLE), FUSED).view(1, -1, 3, HEADS, HEAD).permute(2, 0, 3, 1, 4)
    angles = torch.outer(torch.arange(len(ids)), 100 ** -(torch.arange(HEAD // 2) / HEAD)).repeat(1, 2)
    q, k = (x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin() for x in (q, k))
    return F.linear(F.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1).flatten(1), OUT)


def turned(x, start):
    angles = (torch.arange(len(x)) + start)[:, None, None] / 100 ** (torch.arange(HEAD // 2) / HEAD)
    low, high = x.chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)


def port(ids, fault, past, start=0):
    fused = TABLE[ids] @ FUSED.T
    q, k, v = fused.view(-1, 3, HEADS, HEAD).unbind(1)
    q = turned(q, start)
    k = k * 1.5 - 0.2 * k.flip(-1) if fault == "keys" else turned(k, start)  # culprit: keys
    if past:
        k = torch.cat([past["k"], k])
        v = torch.cat([v, past["v"]] if fault == "order" else [past["v"], v])  # culprit: order
    past.update(k=k, v=v)
    scores = torch.einsum("thd,shd->hts", q, k) / HEAD**0.5
    is_seen = torch.arange(len(k)) <= torch.arange(len(q))[:, None] + start + (fault == "mask")
    scores = torch.where(is_seen, scores, -1e9)  # culprit: mask
    shares = scores.softmax(1 if fault == "axis" else 2)  # culprit: axis
    return torch.einsum("hts,shd->thd", shares, v).flatten(1) @ OUT.T


@pytest.mark.parametrize(
    ("fault", "title"), [(None, ""), ("keys", ""), ("mask", "masked differently"), ("axis", "another axis")]
)
def test_a_line_inside_a_fused_attention(tmp_path, fault, title):
    check(compare(tmp_path, lambda b: port(IDS, fault, {}) if b else reference(IDS), noise=True), fault, title)


@pytest.mark.parametrize(("fault", "title"), [(None, ""), ("keys", ""), ("order", "joined in another order")])
def test_a_line_of_a_cached_port(tmp_path, fault, title):
    def cached():
        past, pieces = {}, IDS.split([8, 2, 1, 1])
        return torch.cat([port(ids, fault, past, start) for ids, start in zip(pieces, (0, 8, 10, 11))])

    check(compare(tmp_path, lambda b: cached() if b else reference(IDS), noise=True), fault, title)


@pytest.mark.parametrize("fault", [None, "halves"])
def test_the_other_half_of_a_fused_product(tmp_path, fault):
    def program(b):
        fused = F.linear(data(20, WIDTH), FUSED[: 2 * WIDTH])
        if not b:
            return F.silu(fused[:, :WIDTH]) @ OUT
        gate = fused.chunk(2, 1)[fault == "halves"]
        opening = torch.sigmoid(gate)  # culprit: halves
        return (gate * opening) @ OUT

    check(compare(tmp_path, program, noise=True), fault, "other elements", is_certain=False)


@pytest.mark.parametrize("fault", [None, "resize"])
def test_a_function_on_the_weights(tmp_path, fault):
    def resized(table):
        grid = table.T.reshape(1, WIDTH, 4, 4)
        grid = F.interpolate(grid, (5, 3), mode="bilinear" if fault else "bicubic")  # culprit: resize
        return grid.flatten(2)[0].T

    def program(b):
        x, table = data(15, WIDTH) @ OUT, data(16, WIDTH, seed=3)
        if b:
            return (x + resized(table)) @ FUSED.T
        return F.linear(x + F.interpolate(table.T.view(1, -1, 4, 4), (5, 3), mode="bicubic").view(WIDTH, -1).T, FUSED)

    check(compare(tmp_path, program, noise=True), fault)


@pytest.mark.parametrize("fault", [None, "scale"])
def test_constants_that_only_make_indices_are_no_suspects(tmp_path, fault):
    def program(b):
        x = data(TOKENS, WIDTH) @ OUT
        if not b:
            rows = (torch.log(torch.arange(TOKENS) + 1.0) * 4.7).long()
            return (x[rows] / torch.tensor(float(WIDTH)).mul(3).sqrt()) @ FUSED.T
        picked = x[torch.tensor([0, 3, 5, 6, 7, 8, 9, 9, 10, 10, 11, 11])]
        scaled = picked / (WIDTH if fault else 3 * WIDTH) ** 0.5  # culprit: scale
        return F.linear(scaled, FUSED)

    report = compare(tmp_path, program, noise=True)
    check(report, fault, "constant differs")
    assert fault is None or "8.485" in report.findings[0].evidence


@pytest.mark.parametrize("fault", [None, "mean"])
def test_a_mean_over_repeated_samples(tmp_path, fault):
    def program(b):
        rows = torch.arange(24 if b else 21) % 21
        scores = [(data(21, WIDTH)[part] @ OUT).amax(1) for part in rows.chunk(4 if b else 1)]
        gathered = torch.cat(scores)
        return (gathered if fault else gathered[:21]).mean()  # culprit: mean

    check(compare(tmp_path, program), fault, "Other numbers of values")


@pytest.mark.parametrize("fault", [None, "shared"])
def test_layers_that_share_a_cache(tmp_path, fault):
    weights = [(data(3 * WIDTH, WIDTH, seed=n, scale=0.2), data(WIDTH, WIDTH, seed=5 + n, scale=0.2)) for n in (1, 2)]

    def whole():
        x = F.embedding(IDS, TABLE)
        for fused, out in weights:
            x = x + F.linear(F.scaled_dot_product_attention(*F.linear(x, fused).chunk(3, 1), is_causal=True), out)
        return x

    def step(x, positions, caches):
        for (fused, out), cache in zip(weights, caches):
            q, pair = (x @ fused.T).split([WIDTH, 2 * WIDTH], 1)
            cache.index_copy_(0, positions, pair)
            scores = q @ cache[:, :WIDTH].T / WIDTH**0.5  # culprit: shared
            scores = scores.masked_fill(torch.arange(TOKENS) > positions[:, None], -torch.inf)
            x = x + scores.softmax(1) @ cache[:, WIDTH:] @ out.T
        return x

    def cached():
        caches = [torch.zeros(TOKENS, 2 * WIDTH) for _ in weights]
        caches = caches[:1] * 2 if fault else caches
        return torch.cat([step(TABLE[IDS[each]], each, caches) for each in torch.arange(TOKENS).split([8, 2, 2])])

    check(compare(tmp_path, lambda b: cached() if b else whole(), noise=True), fault, "share one cache")


@pytest.mark.parametrize("fault", [None, "stacked"])
def test_weights_that_are_read_out_of_a_stack(tmp_path, fault):
    weights = [data(WIDTH, WIDTH, seed=n, scale=0.3) for n in range(1, 8)]

    def program(b):
        x = F.embedding(IDS, TABLE)
        if not b:
            for weight in weights:
                x = F.linear(x, weight).tanh()
            return x
        for number, weight in enumerate(torch.stack(weights)):
            x = x @ (weight if fault and number == 1 else weight.T)  # culprit: stacked
            x = x.tanh()
        return x

    report = compare(tmp_path, program, noise=True)
    check(report, fault)
    assert "not-located" not in {finding.cause for finding in report.findings}


@pytest.mark.parametrize("fault", [None, "rows"])
def test_results_that_are_not_put_back_in_order(tmp_path, fault):
    def program(b):
        order = torch.tensor([3, 0, 4, 1, 2, 5, 5] if b else range(6))
        found = (data(6, WIDTH)[order] @ OUT).tanh() @ FUSED.T
        return found[order[:6] if fault else order[:6].argsort()] if b else found  # culprit: rows

    check(compare(tmp_path, program, noise=True), fault, "result is in another order")


@pytest.mark.parametrize("fault", [None, "stale"])
def test_a_cache_whose_values_are_written_in_one_place(tmp_path, fault):
    def cached():
        keys, values, outputs = torch.zeros(TOKENS, WIDTH), torch.zeros(TOKENS, WIDTH), []
        for start, end in ((0, 8), (8, 10), (10, 12)):
            q, k, v = (TABLE[IDS[start:end]] @ FUSED.T).chunk(3, 1)
            keys[start:end] = k
            values[slice(end - start) if fault else slice(start, end)] = v  # culprit: stale
            scores = q @ keys[:end].T / WIDTH**0.5 + torch.full((end - start, end), -torch.inf).triu(start + 1)
            outputs.append(scores.softmax(1) @ values[:end] @ OUT.T)
        return torch.cat(outputs)

    def whole():
        operands = F.linear(F.embedding(IDS, TABLE), FUSED).chunk(3, 1)
        return F.linear(F.scaled_dot_product_attention(*operands, is_causal=True), OUT)

    check(compare(tmp_path, lambda b: cached() if b else whole(), noise=True), fault, "overwritten")


@pytest.mark.parametrize("fault", [None, "bias"])
def test_a_bias_that_each_shard_adds(tmp_path, fault):
    def program(b):
        x, bias = (TABLE[IDS] @ OUT).tanh(), data(3 * WIDTH, seed=4)
        if not b:
            return F.linear(x, FUSED, bias)
        first, second = (part @ columns.T for part, columns in zip(x.chunk(2, 1), FUSED.chunk(2, 1)))
        offset = bias * 2 if fault else bias  # culprit: bias
        return first + second + offset

    check(compare(tmp_path, program, noise=True), fault)
