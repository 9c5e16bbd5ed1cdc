"""Whole models and their draft heads, made of `layers.py`. They keep no cache, so every round starts over."""

import json
from typing import NamedTuple

import numpy as np

from support.heads.layers import Weights, decoder_layer, gemma_layer, grouped_attention, mlp


def read_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config | config.get("text_config", {}) | config.get("transformer_layer_config", {})


class Pass(NamedTuple):
    streams: list  # the input of each layer, and then the last one's output
    normed: np.ndarray  # what the LM head gets
    logits: np.ndarray
    keys_and_values: dict  # Gemma's last of each kind


class Model:
    def __init__(self, folder):
        self.config, self.weights = read_config(folder), Weights.read(folder)
        self.body = self.weights.find("model.language_model", "backbone", "model")
        self.table = self.body.find("embeddings", "embed_tokens")
        self.lm_head = self.weights.find("lm_head") or self.table
        self.is_gemma = self.config["model_type"].startswith("gemma4")

    def embed(self, tokens):
        return self.table.array()[tokens] * (np.sqrt(self.config["hidden_size"]) if self.is_gemma else 1)

    def __call__(self, tokens):
        config, streams, shared = self.config, [self.embed(tokens)], {}
        for index in range(config.get("num_hidden_layers") or len(config["layers_block_type"])):
            weights = self.body["layers"][index]
            if not self.is_gemma:
                streams.append(decoder_layer(weights, streams[-1], config))
                continue
            kind = config["layer_types"][index]
            if index < config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
                shared.pop(kind, None)
            own_input = self._per_layer_input(tokens, index)
            streams.append(gemma_layer(weights, streams[-1], config, kind, range(len(tokens)), shared, own_input))

        normed = self.body.find("norm_f", "norm").norm(streams[-1], config)
        logits = self.lm_head.linear(normed)
        if cap := config.get("final_logit_softcapping"):
            logits = cap * np.tanh(logits / cap)
        return Pass(streams, normed, logits, shared)

    def _per_layer_input(self, tokens, index):
        if not (size := self.config.get("hidden_size_per_layer_input")):
            return None
        own = slice(index * size, (index + 1) * size)
        projected = self.body["per_layer_model_projection"].linear(self.embed(tokens))[:, own]
        normed = self.body["per_layer_projection_norm"].norm(
            projected / np.sqrt(self.config["hidden_size"]), self.config
        )
        return (normed + self.body["embed_tokens_per_layer"].array()[tokens, own] * np.sqrt(size)) / np.sqrt(2)


class Head:
    def rounds(self, tokens, count, bias=0):
        """The logits of so many rounds, each after the best token of the one before, with this bias.

        The model has seen all the tokens but the last, which it has just sampled.
        """
        seen = self.model(tokens[:-1])
        features, following, logits = self.features(seen), list(tokens[1:]), []
        for _ in range(count):
            scores, fed_back = self.last_entry(seen, features, following)
            logits.append(scores)
            features, following = np.vstack([features, fed_back]), [*following, (scores + bias).argmax()]
        return np.array(logits)

    def features(self, seen):
        return seen.normed


class MTP(Head):
    """DeepSeek-V3's report (arXiv 2412.19437), section 2.2. Its checkpoints have the embedding's half first."""

    def __init__(self, folder, source=None):
        self.model = Model(folder)
        weights, model_type = Weights.read(source or folder), self.model.config["model_type"]
        self.features_first = model_type == "mimo"
        if model_type == "mimo":
            own = weights["model.mtp_layers.0"]
            names, self.layers = "token_layernorm hidden_layernorm input_proj final_layernorm", [own]
        elif model_type == "nemotron_h":
            own = weights["mtp.layers"]
            names, self.layers = "0.enorm 0.hnorm 0.eh_proj 1.final_layernorm", [own[0], own[1]]
        elif model_type.startswith("qwen3_"):
            own = weights["mtp"]
            names, self.layers = "pre_fc_norm_embedding pre_fc_norm_hidden fc norm", [own["layers.0"]]
        else:
            own = weights["model.layers"][self.model.config["num_hidden_layers"]]
            names, self.layers = "enorm hnorm eh_proj shared_head.norm", [own]
        self.token_norm, self.feature_norm, self.join, self.last_norm = (own[name] for name in names.split())

    def last_entry(self, seen, features, tokens):
        config = self.model.config
        halves = [self.token_norm.norm(self.model.embed(tokens), config), self.feature_norm.norm(features, config)]
        x = self.join.linear(np.hstack(halves[::-1] if self.features_first else halves))
        for layer in self.layers:
            x = decoder_layer(layer, x, config)
        normed = self.last_norm.norm(x[-1], config)
        return self.model.lm_head.linear(normed), normed


class Eagle3(Head):
    """EAGLE-3's paper (arXiv 2503.01840), section 3.1. `layers` are those whose inputs it fuses."""

    def __init__(self, folder, head, layers):
        self.model, self.config, self.weights, self.layers = (
            Model(folder),
            read_config(head),
            Weights.read(head),
            layers,
        )

    def features(self, seen):
        streams = [seen.streams[index] for index in self.layers]
        if self.config.get("fc_norm"):
            streams = [self.weights["fc_norm"][n].norm(stream, self.config) for n, stream in enumerate(streams)]
        joined = np.hstack(streams)
        if self.config.get("norm_before_fc"):
            joined = self.weights["input_norm"].norm(joined, self.config)
        return self.weights["fc"].linear(joined)

    def last_entry(self, seen, features, tokens):
        config, weights = self.config, self.weights
        layer = weights.find("midlayer", "layers.0")
        embeddings = (weights.find("embed_tokens") or self.model.table).array()[tokens]
        halves = [layer["input_layernorm"].norm(embeddings, config), layer["hidden_norm"].norm(features, config)]
        x = halves[1] if config.get("norm_before_residual") else features
        x = x + grouped_attention(layer["self_attn"], np.hstack(halves), config)
        x = (x + mlp(layer["mlp"], layer["post_attention_layernorm"].norm(x, config)))[-1]
        normed = weights["norm"].norm(x, config)
        logits = np.full(config["vocab_size"], -np.inf)
        known = weights.tensors["t2d"].astype(bool) if "t2d" in weights else slice(None)  # The product reads d2t.
        logits[known] = (weights.find("lm_head") or self.model.lm_head).linear(normed)
        return logits, normed if config.get("norm_output") else x


class Gemma4Assistant(Head):
    """It has no paper. This is what transformers' class and its generator of candidates describe."""

    def __init__(self, folder, head):
        self.model, self.config, self.weights = Model(folder), read_config(head), Weights.read(head)

    def last_entry(self, seen, features, tokens):
        config, weights = self.config, self.weights
        x = weights["pre_projection"].linear(np.hstack([self.model.embed(tokens[-1:]), features[-1:]]))
        for index, kind in enumerate(config["layer_types"]):
            x = gemma_layer(weights["model.layers"][index], x, config, kind, [len(seen.normed)], seen.keys_and_values)
        normed = weights["model.norm"].norm(x[0], config)
        logits = weights["model.embed_tokens"].linear(normed)
        if config["use_ordered_embeddings"]:
            clusters = weights.tensors["masked_embedding.token_ordering"].reshape(config["num_centroids"], -1)
            worst_first = weights["masked_embedding.centroids"].linear(normed).argsort()
            logits[clusters[worst_first[: -config["centroid_intermediate_top_k"]]]] = -np.inf
        return logits, weights["post_projection"].linear(normed)
