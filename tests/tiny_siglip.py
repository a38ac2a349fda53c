"""A narrow random SigLIP in the published layout, with a vocabulary of Latin letters."""

import io
import string

import sentencepiece
import torch
from safetensors.torch import save_file

WIDTH, HIDDEN, BLOCKS, GRID, LENGTH, PIECES = 128, 32, 2, 7, 48, 300


def save_siglip(folder, seed=0):
    folder.mkdir(exist_ok=True)
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a photo of a", string.ascii_lowercase + string.digits] * 9),
        model_writer=pieces, vocab_size=PIECES, hard_vocab_limit=False, byte_fallback=True,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2, num_threads=1,
    )  # fmt: skip
    (folder / "spiece.model").write_bytes(pieces.getvalue())

    square, mlp = (WIDTH, WIDTH), {"mlp.fc1": (HIDDEN, WIDTH), "mlp.fc2": (WIDTH, HIDDEN)}
    block = {f"self_attn.{part}_proj": square for part in ("q", "k", "v", "out")}
    block |= mlp | {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}
    head = mlp | {"attention.out_proj": square, "layernorm": (WIDTH,)}
    layers = {
        "text_model.final_layer_norm": (WIDTH,),
        "text_model.head": square,
        "vision_model.embeddings.patch_embedding": (WIDTH, 3, 16, 16),
        "vision_model.post_layernorm": (WIDTH,),
        **{f"vision_model.head.{name}": shape for name, shape in head.items()},
        **{
            f"{tower}_model.encoder.layers.{number}.{name}": shape
            for tower in ("text", "vision")
            for number in range(BLOCKS)
            for name, shape in block.items()
        },
    }
    shapes = {
        "logit_scale": (1,),
        "logit_bias": (1,),
        "text_model.embeddings.token_embedding.weight": (PIECES, WIDTH),
        "text_model.embeddings.position_embedding.weight": (LENGTH, WIDTH),
        "vision_model.embeddings.position_embedding.weight": (GRID**2, WIDTH),
        "vision_model.head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "vision_model.head.attention.in_proj_bias": (3 * WIDTH,),
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
    }
    generator = torch.Generator().manual_seed(seed)
    tensors = {"vision_model.head.probe": torch.randn(1, 1, WIDTH, generator=generator)}
    for key, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        is_gain = noise.ndim == 1 and key.endswith("weight")
        tensors[key] = noise / noise[0].numel() ** 0.5 if noise.ndim > 1 else is_gain + noise / 99
    save_file(tensors, folder / "model.safetensors")
    return folder


def in_transformers(folder):
    from safetensors.torch import load_file
    from transformers import SiglipConfig, SiglipModel

    common = {
        "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": BLOCKS,
        "num_attention_heads": WIDTH // 64,
    }  # fmt: skip
    text = {"vocab_size": PIECES, "max_position_embeddings": LENGTH}
    text |= {"bos_token_id": None, "eos_token_id": 1}
    config = SiglipConfig(
        text_config=common | text, vision_config=common | {"image_size": 16 * GRID}
    )
    model = SiglipModel(config).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model
