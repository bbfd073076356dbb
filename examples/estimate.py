"""What one call of a `transformers` model would cost on an Ascend 950. Modelled, in bf16, with no weights.

python examples/estimate.py HuggingFaceTB/SmolLM2-135M --length 2048
python examples/estimate.py config.json --batch 32 --length 4096 --decode
python examples/estimate.py llama --layers 2 --train      a model type, with its default sizes
"""

import argparse
import inspect
import sys

import torch
import transformers

import pto_inductor
from pto_inductor import chip


def load_config(name, layers):
    is_type = name in transformers.CONFIG_MAPPING
    config = (transformers.AutoConfig.for_model if is_type else transformers.AutoConfig.from_pretrained)(name)
    if layers:
        text = config.get_text_config()
        for count in ("num_hidden_layers", "num_decoder_layers", "decoder_layers"):
            if hasattr(text, count):
                setattr(text, count, layers)
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
    return config


def build(config):
    """With its head if it generates text."""
    kind = transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "is_decoder", True):
        kind = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return kind.from_config(config, dtype=torch.bfloat16)


def inputs_for(model, batch, length, mode):
    config = model.config
    if mode == "decode" and (config.is_encoder_decoder or not model.can_generate()):
        sys.exit(f"--decode needs a decoder-only model, and {type(model).__name__} is not one.")
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {
            "pixel_values": torch.empty(batch, config.num_channels, *sides, dtype=model.dtype, device="meta")
        }
    if model.main_input_name != "input_ids":
        sys.exit(
            f"{type(model).__name__} takes {model.main_input_name}. Only tokens and images can be made up."
        )
    tokens = torch.empty(batch, 1 if mode == "decode" else length, dtype=torch.int64, device="meta")
    inputs = {"input_ids": tokens, "attention_mask": tokens.new_empty(batch, length)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.empty_like(tokens)
    if not model.can_generate():
        return inputs
    if mode == "train":
        return inputs | {"labels": torch.empty_like(tokens), "use_cache": False}
    if mode == "prefill":
        return inputs | {"use_cache": False} | ({} if config.is_encoder_decoder else {"logits_to_keep": 1})
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    inputs[name] = transformers.StaticCache(config, length)
    with torch.no_grad():
        model(**inputs)  # allocates the cache
    return inputs


def estimate(config, batch, length, mode, **options):
    model = build(config).train(mode == "train")
    inputs = inputs_for(model, batch, length, mode)
    compiled = torch.compile(model, backend="pto", dynamic=False, options={"target": "sim", **options})
    with torch.set_grad_enabled(mode == "train"), pto_inductor.explain() as report:
        result = compiled(**inputs)[0]  # the loss, if there are labels
        if mode == "train":
            result.backward(torch.empty_like(result))
    return report


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hub, a folder, a config.json, or a model type")
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--length", type=positive, default=512, help="of the prompt, or of the cache")
    parser.add_argument("--layers", type=positive, help="model only so many layers, which is quicker")
    parser.add_argument("--chip", default=chip.DEFAULT_CHIP, choices=chip.CHIPS)
    parser.add_argument("--sources", metavar="FOLDER", help="save every kernel there")
    modes = parser.add_mutually_exclusive_group()
    for mode, meaning in (("decode", "one token on a static cache"), ("train", "forward and backward")):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=meaning)
    parser.set_defaults(mode="prefill")
    arguments = parser.parse_args()
    try:
        config = load_config(arguments.model, arguments.layers)
    except (OSError, ValueError) as error:
        sys.exit(f"No config could be read from {arguments.model!r}: {error}")
    report = estimate(config, arguments.batch, arguments.length, arguments.mode, chip=arguments.chip)
    print(report)
    if arguments.sources:
        report.save_sources(arguments.sources)


if __name__ == "__main__":
    main()
