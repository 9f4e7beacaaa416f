import threading

import pytest
import torch
from safetensors.torch import save_file

from tensorweld.core import CancelledError, RefusalError, fuse, fuse_state_dict, stream_blocks
from tests.support.flux import flux_shapes, random_lora, random_weights
from tests.support.measures import assert_same_tensors

SHAPES = flux_shapes(doubles=3, singles=4)
LORA = random_lora(SHAPES, where="")


def copies(stream):
    return [(index, {k: t.clone() for k, t in tensors.items()}) for index, tensors in stream]


def block_of(tensors, name, number):
    prefix = f"{name}.{number}."
    return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}


@pytest.mark.parametrize("pin", [False, True])
def test_interleaved_lists_give_the_fused_blocks_in_two_buffers(tmp_path, device, pin):
    base = random_weights(SHAPES, device=device)
    del base["single_blocks.2.linear1.bias"]
    save_file(base, tmp_path / "m.safetensors")
    fused = fuse_state_dict(base, [(LORA, 0.8)])
    lists = ["double_blocks", "single_blocks"]
    order = [(lists[1], 3), (lists[0], 0), (lists[1], 2), (lists[1], 2), (lists[0], 1)]
    stream = stream_blocks(
        tmp_path / "m.safetensors", lists, [(LORA, 0.8)], device, order=order, pin=pin
    )
    storages = set()
    for _ in range(2):
        for wanted, (index, tensors) in zip(order, stream, strict=True):
            assert index == wanted
            assert_same_tensors(tensors, block_of(fused, *index))
            storages |= {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        if pin:
            (tmp_path / "m.safetensors").unlink(missing_ok=True)
    assert len(storages) == 2


def test_sensitive_layers_have_their_own_type(device):
    base = random_weights(SHAPES, torch.float32)
    stream = stream_blocks(
        base, "single_blocks", device=device, dtype="bf16", sensitive_dtype=torch.float32
    )
    index, tensors = copies(stream)[-1]
    expected = block_of(base, "single_blocks", 3)
    assert index == 3
    assert torch.equal(tensors["linear2.weight"].cpu(), expected["linear2.weight"].bfloat16())
    assert torch.equal(tensors["norm.key_norm.scale"].cpu(), expected["norm.key_norm.scale"])
    assert stream.rest().keys() == {key for key in base if not key.startswith("single_blocks")}


def test_only_changes_that_are_written_back_last(device):
    base = random_weights(SHAPES)
    stream = stream_blocks(base, "double_blocks", device=device, pin=True)
    for index, tensors in stream:
        tensors["img_mlp.0.bias"].fill_(7)
        if index == 1:
            stream.write_back()
    assert [bool((t["img_mlp.0.bias"] == 7).all()) for _, t in copies(stream)] == [
        False,
        True,
        False,
    ]
    assert_same_tensors(base, random_weights(SHAPES))


@pytest.mark.cuda
def test_a_buffer_is_not_refilled_while_kernels_still_read_it():
    base = random_weights(SHAPES)
    stream = stream_blocks(base, "single_blocks", pin=True)
    for _ in range(2):
        seen = []
        for _, tensors in stream:
            torch.cuda._sleep(100_000_000)
            seen.append(tensors["linear1.weight"].clone())
        for number, weight in enumerate(seen):
            assert torch.equal(weight.cpu(), base[f"single_blocks.{number}.linear1.weight"])


def test_an_unknown_or_ambiguous_list_is_refused():
    base = {f"{tower}.layers.0.w": torch.ones(2) for tower in ("text", "vision")}
    with pytest.raises(RefusalError, match=r"text\.layers, vision\.layers"):
        stream_blocks(base, "layers", device="cpu")
    with pytest.raises(RefusalError, match="no block list"):
        stream_blocks(base, "blocks", device="cpu")


def test_smollm2_block_by_block_gives_the_logits_of_the_whole(smollm2, tmp_path):
    from transformers import AutoModelForCausalLM

    loras, tokens = [(lora, 0.8) for lora in smollm2.loras], torch.tensor([[504, 3575, 282, 4649]])
    fuse(smollm2.folder, loras, tmp_path / "fused")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    expected = model(tokens, use_cache=False).logits

    stream = stream_blocks(smollm2.folder, "layers", loras, "cpu")
    rest, layer = stream.rest(), model.model.layers[0].to("meta")
    hidden = rest["model.embed_tokens.weight"][tokens]
    rotary = {"position_embeddings": model.model.rotary_emb(hidden, torch.arange(4)[None])}
    for _, tensors in stream:
        hidden = torch.func.functional_call(layer, tensors, hidden, rotary, strict=True)
    hidden = torch.func.functional_call(
        model.model.norm, {"weight": rest["model.norm.weight"]}, hidden
    )
    assert torch.equal(
        torch.nn.functional.linear(hidden, rest["model.embed_tokens.weight"]), expected
    )
    block = sum(tensor.nbytes for tensor in tensors.values())
    assert 2 * block <= stream.memory.held["host"] < 2.1 * block


def test_every_pass_reports_progress_and_can_be_cancelled():
    seen, cancel = [], threading.Event()
    base = random_weights(SHAPES)
    stream = stream_blocks(
        base, "single_blocks", device="cpu", pin=True, progress=seen.append, cancel=cancel
    )
    for _ in range(2):
        assert [seen[-1].fraction for _ in stream] == [0.25, 0.5, 0.75, 1]
    cancel.set()
    with pytest.raises(CancelledError):
        list(stream)
