"""Tiny starting models in the forms that real ones are published in."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import BOS, EOS, FAMILIES, PAD, VOCAB_SIZE, save_tiny_model, tiny_tokenizer

PROCESSOR = {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"}
_TEXT = FAMILIES["qwen3"] | {"vocab_size": VOCAB_SIZE, "initializer_range": 0.2}
_TEXT |= {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_QWEN = _TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
MULTIMODAL = {
    "qwen3_5": {"text_config": _QWEN, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {
        "text_config": _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 16},
        "vision_config": _QWEN_TOWER,
    },
    "gemma3": {
        "text_config": _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "rope_local_base_freq": 50.0},
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}


def edit_json(file, *removed, **changes):
    fields = {name: value for name, value in json.loads(file.read_text()).items() if name not in removed}
    file.write_text(json.dumps(fields | changes))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})


def save_multimodal(folder, family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **MULTIMODAL[family]))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    if family == "gemma3":  # as Google published it
        rename = ("vision_tower.vision_model.", "vision_tower."), ("vision_tower.", "vision_tower.vision_model.")
        edit_weights(folder, lambda all: {name.replace(*rename[0]).replace(*rename[1]): all[name] for name in all})
    return folder


def quantize_to_fp8(folder):
    """In blocks of 8 x 8. Returns the values that the files then stand for."""
    meant = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "fc1.weight"))]:
            blocks = tensors[name].unflatten(0, (-1, 8)).unflatten(2, (-1, 8))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            small = (blocks / scales).to(torch.float8_e4m3fn)
            meant[name] = (small.float() * scales).reshape_as(tensors[name])
            tensors |= {name: small.reshape_as(meant[name]), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
        return tensors

    edit_weights(folder, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [8, 8]}
    edit_json(folder / "config.json", quantization_config=settings)
    return meant


def save_mxfp4(folder):
    """A gpt-oss with random 4-bit experts. Returns the values that they stand for."""
    save_tiny_model(folder, "gpt_oss", tied=False)
    meant, random = {}, torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=random)
            exponents = torch.randint(-6, -3, codes.shape[:3], generator=random)
            values = magnitudes[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** exponents[..., None]
            meant[name] = values.flatten(2).transpose(1, 2)
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        return tensors

    edit_weights(folder, quantize)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    return meant
