"""Generates for several prompts at once on a paged cache, in plain PyTorch.

python examples/serve.py [--check] [--report] [--tokens 32] [PROMPT ...]

The prompts are packed end to end for one pass that fills the cache. Then each step decodes a token for all.
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import pto_inductor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Hi!",
    "What is the capital of France?",
    "Explain to a child, in one sentence, why the sky is blue.",
]
PAGE = 16  # tokens


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def attend_within_prompts(query, key, value, keys, values, sequences):
    position = torch.arange(len(query), device=query.device)
    keep = (sequences[:, None] == sequences) & (position[:, None] >= position)
    heads = (each.transpose(0, 1)[None] for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, keep, enable_gqa=True)[0].transpose(0, 1)


def attend_to_pages(query, key, value, keys, values, table, lengths):
    key, value = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    live = torch.arange(key.shape[2], device=key.device) < lengths.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(query[:, :, None], key, value, live, enable_gqa=True)


def run_layer(layer, x, cos, sin, keys, values, slots, attend, *how):
    """`x` has a row for each token, and `slots` says where in the cache each goes."""
    attention, normed = layer.self_attn, layer.input_layernorm(x)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (each(normed).unflatten(-1, (-1, attention.head_dim)) for each in projections)
    query, key = rotated(query, cos, sin), rotated(key, cos, sin)
    keys.flatten(0, 1)[slots] = key
    values.flatten(0, 1)[slots] = value
    x = x + attention.o_proj(attend(query, key, value, keys, values, *how).flatten(1))
    return x + layer.mlp(layer.post_attention_layernorm(x))


def greedy(model, x):
    return model.lm_head(model.model.norm(x)).argmax(-1)


@torch.no_grad()
def generate(model, prompts, count, **options):
    """The next `count` tokens of each prompt, which is a list of token ids."""
    # Every layer runs the same two compiled graphs.
    layer_step, pick = (torch.compile(each, backend="pto", options=options) for each in (run_layer, greedy))
    config, layers, lengths = model.config, model.model.layers, torch.tensor(list(map(len, prompts)))
    needed = (lengths + count + PAGE - 1) // PAGE
    free = torch.randperm(int(needed.sum())).split(needed.tolist())  # a sequence's pages may lie anywhere
    table = torch.nn.utils.rnn.pad_sequence(free, batch_first=True)
    shape = (int(needed.sum()), PAGE, config.num_key_value_heads, config.head_dim)
    caches = [[torch.empty(shape, dtype=model.dtype) for _ in "kv"] for _ in layers]

    def forward(tokens, sequences, positions, *attention):
        x = model.model.embed_tokens(tokens)
        cos, sin = (each[0] for each in model.model.rotary_emb(x, positions[None]))
        slots = table[sequences, positions // PAGE] * PAGE + positions % PAGE
        for layer, cache in zip(layers, caches, strict=True):
            x = layer_step(layer, x, cos, sin, *cache, slots, *attention)
        return x

    everyone = torch.arange(len(prompts))
    sequences, positions = everyone.repeat_interleave(lengths), torch.cat(list(map(torch.arange, lengths)))
    packed = torch.tensor([token for prompt in prompts for token in prompt])
    x = forward(packed, sequences, positions, attend_within_prompts, sequences)
    tokens = [pick(model, x[lengths.cumsum(0) - 1])]
    for step in range(1, count):
        x = forward(tokens[-1], everyone, lengths + step - 1, attend_to_pages, table, lengths + step)
        tokens.append(pick(model, x))
    return torch.stack(tokens, 1).tolist()


def until(end, tokens):
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--check", action="store_true", help="compare with `generate()`, a prompt at a time")
    parser.add_argument("--report", action="store_true", help="print what ran")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    chats = [[{"role": "user", "content": text}] for text in arguments.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]

    with pto_inductor.explain() as report:
        answers = [until(tokenizer.eos_token_id, each) for each in generate(model, prompts, arguments.tokens)]
    for text, prompt, answer in zip(arguments.prompts, prompts, answers, strict=True):
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
        if arguments.check:
            expected = model.generate(
                torch.tensor([prompt]), max_new_tokens=arguments.tokens, do_sample=False
            )
            assert answer == expected[0, len(prompt) :].tolist(), "generate() gives other tokens"
    if arguments.check:
        print("These are the tokens that generate() gives.")
    if arguments.report:
        print(report)


if __name__ == "__main__":
    main()
