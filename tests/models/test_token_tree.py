import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pentagym.models.local.tree.token_tree import TokenTree

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12)


def visible(tree, start, stop, overhead, window):
    rows = []
    for block in tree.blocks(start, stop, overhead, window):
        keys = np.arange(len(tree))[block.keys]
        rows += [keys[row].tolist() for row in block.mask]
    return rows


@given(SEQUENCES)
def test_each_distinct_prefix_is_one_node(sequences):
    tree = TokenTree()
    paths = [tree.add(ids) for ids in sequences]
    assert len(tree) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    for ids, path in zip(sequences, paths, strict=True):
        assert [tree.tokens[node] for node in path] == ids
        assert [tree.depths[node] for node in path] == list(range(len(ids)))
        assert len(tree.nodes_of([*ids, 9, 0])) == len(ids)


@given(SEQUENCES, st.booleans(), st.sampled_from([0, 50, 10**6]), st.data())
def test_a_node_sees_exactly_its_ancestors(sequences, in_turns, overhead, data):
    tree = TokenTree()
    paths = [tree.add([] if in_turns else ids) for ids in sequences]
    for depth in range(12 * in_turns):  # as in decoding: every sequence grows a token at a time
        for ids, path in zip(sequences, paths, strict=True):
            if depth < len(ids):
                tree.extend(path, ids[depth])
    ancestors = {node: list(path[: at + 1]) for path in paths for at, node in enumerate(path)}
    start = data.draw(st.integers(0, len(tree) - 1))
    stop = data.draw(st.integers(start + 1, len(tree)))
    window = data.draw(st.none() | st.integers(1, 12))
    expected = [ancestors[node][-(window or 12) :] for node in range(start, stop)]
    assert visible(tree, start, stop, overhead, window) == expected


def test_attention_work_grows_with_the_batch_not_its_square():
    def pairs(count):
        tree = TokenTree()
        for first in range(count):
            tree.add([0] * 20 + [first + 1] * 100)
        return sum(block.mask.size for block in tree.blocks(0, len(tree), 8000))

    assert pairs(200) < 12 * pairs(20)


def test_a_short_sibling_leaves_no_gap_in_a_long_sequences_masks():
    tree = TokenTree()
    tree.add([1] * 50 + [0] * 10)
    tree.add([1] * 3000)
    last = tree.blocks(0, len(tree), 8000)[-1]
    assert last.mask[:, : -len(last.mask)].all()


def test_a_long_chain_is_cut_into_causal_blocks():
    tree = TokenTree()
    tree.add([1] * 700)
    assert visible(tree, 0, 700, 0, None) == [list(range(node + 1)) for node in range(700)]
