import torch
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel
from safetensors.torch import load_file

from tests.app.window.driving import click, drop, press, text_of, type_into
from tests.support.flux import random_weights
from tests.support.measures import assert_accurate

CLIP_LAYER = "text_model.encoder.layers.0.self_attn.q_proj"


def kohya(name, rows, columns):
    shapes = {f"{name}.lora_down.weight": (2, columns), f"{name}.lora_up.weight": (rows, 2)}
    return random_weights(shapes, torch.float32, std=0.1)


def test_a_wall_of_keys_is_one_group_with_one_click(window, flux, save):
    strays = {k: v for n in range(400) for k, v in kohya(f"diffusion_model.x.{n}", 4, 4).items()}
    path = save("strays", flux.tensors[0] | strays)
    drop(window, flux.model, path)
    card = window.stack.cards[path]
    assert "26/426 layers" in text_of(card) and "(400 layers)" in text_of(card)
    assert len(card.messages.messages) == 1
    assert card.width() <= window.stack.width()
    assert not window.output_bar.start.isEnabled()

    press(window, "Leave these out")
    click(window, window.output_bar.start)
    assert "400 layers left out" in text_of(window.job_panel)
    press(window, "Undo")
    assert not window.output_bar.start.isEnabled()


def test_leaving_out_an_absent_encoder_does_not_excuse_a_misspelt_key(window, flux, save):
    encoder = kohya("lora_te1_" + CLIP_LAYER.replace(".", "_"), 8, 8)
    path = save("both", flux.tensors[0] | encoder | kohya("diffusion_model.img_inn", 64, 64))
    drop(window, flux.model, path)
    assert "The model has no CLIP-L text encoder" in text_of(window.stack)
    press(window, "Leave it out")
    assert not window.output_bar.start.isEnabled()
    assert "img_inn" in text_of(window.stack)


def test_text_encoder_has_its_own_strength(window, flux, save):
    from transformers import CLIPTextConfig, CLIPTextModel

    config = CLIPTextConfig(
        hidden_size=768,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=12,
        vocab_size=4,
        bos_token_id=0,
        eos_token_id=1,
    )
    prefix = "text_encoders.clip_l.transformer."
    clip = {
        f"{prefix}text_model.{key.removeprefix('text_model.')}": value
        for key, value in CLIPTextModel(config).state_dict().items()
    }
    encoder = kohya("lora_te1_" + CLIP_LAYER.replace(".", "_"), 768, 768)
    path = save("both", flux.tensors[0] | encoder)
    denoiser = {f"model.diffusion_model.{key}": value for key, value in flux.weights.items()}
    drop(window, save("all-in-one", denoiser | clip), path, flux.loras[1])
    assert not window.stack.cards[flux.loras[1]].text_strength.isVisible()
    type_into(window, window.stack.cards[path].text_strength.box, "0.25")
    click(window, window.output_bar.start)

    down, up = (factor.double() for factor in encoder.values())
    key = f"{prefix}{CLIP_LAYER}.weight"
    assert_accurate(load_file(window.session.job.outcome.output)[key], clip[key] + 0.25 * up @ down)


def test_details_and_the_twin_warning(window, flux, save):
    metadata = {"modelspec.trigger_phrase": "ink wash", "ss_steps": "1500"}
    path = save("style_high_noise", flux.tensors[0], metadata)
    drop(window, save("model_low_noise", flux.weights), path)
    press(window, "Details")
    for expected in ("ink wash", "1500", "rank 4", "Flux.1", "Dialect", "high noise"):
        assert expected in text_of(window.stack)
    assert window.output_bar.start.isEnabled()


def test_a_checkpoint_on_the_stack_is_offered_as_the_model(window, flux, save):
    drop(window, flux.model, flux.loras[0])
    other = save("other", flux.weights)
    drop(window, other, onto=window.stack)
    assert window.session.recipe.model == flux.model
    press(window, "Use as the model")
    assert window.key_tree.title.text() == other.name
    assert window.output_bar.path.text().endswith("other-fused.safetensors")
    assert not window.notices.isVisible()


def test_another_familys_lora_names_both_families(window, flux, save):
    block = "lora_unet_down_blocks_{}_attentions_0_transformer_blocks_0_attn2_to_k"
    layers = kohya(block.format(0), 320, 768) | kohya(block.format(1), 640, 768)
    drop(window, flux.model, save("old", layers))
    (message,) = next(iter(window.stack.cards.values())).messages.messages
    assert "1.5" in message.text and "Flux.1" in message.text
    assert not window.output_bar.start.isEnabled()


def test_a_bad_download_is_named_and_the_rest_opens(window, flux, tmp_path):
    page = tmp_path / "page.safetensors"
    page.write_text("<!doctype html><title>Log in</title>")
    drop(window, page, flux.model)
    assert "page.safetensors: this is a web page" in text_of(window.notices)
    assert window.key_tree.isVisible()


def test_strangers_text_stays_text(window, flux, save):
    markup = "<h1><img src='x'>big</h1>"
    path = save("<b>", flux.tensors[0], {"modelspec.trigger_phrase": markup, "ss_steps": markup})
    drop(window, flux.model, path)
    press(window, "Details")
    labels = window.findChildren(QLabel)
    showing = [each for each in labels if "<" in each.text()]
    assert len(showing) >= 3
    assert {each.textFormat() for each in showing} == {Qt.TextFormat.PlainText}
