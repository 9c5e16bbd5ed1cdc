"""The layers of the families that have heads, from their papers, in NumPy and float64. They see a whole sequence.

Nothing here comes from the product. `test_references.py` shows that the models which they make match transformers.
"""

import numpy as np

from support import load_tensors


class Weights:
    """A checkpoint's tensors under a prefix: `weights["mlp"]["up_proj"].linear(x)`."""

    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    @classmethod
    def read(cls, folder):
        files = map(load_tensors, folder.glob("*.safetensors"))
        return cls({name: tensor for file in files for name, tensor in file.items()})

    def __getitem__(self, module):
        return Weights(self.tensors, f"{self.prefix}{module}.")

    def __contains__(self, name):
        return any(f"{tensor}.".startswith(f"{self.prefix}{name}.") for tensor in self.tensors)

    def find(self, *modules):
        """The first of these that it has, or None."""
        return next((self[module] for module in modules if module in self), None)

    def array(self, name="weight"):
        return self.tensors[self.prefix + name].astype(np.float64)

    def linear(self, x):
        return x @ self.array().T + (self.array("bias") if self.prefix + "bias" in self.tensors else 0)

    def norm(self, x, config):
        """Qwen3-Next and Qwen3.5 store their gains less one."""
        return unit_rms(x, config) * (self.array() + config["model_type"].startswith("qwen3_"))


def unit_rms(x, config):
    eps = config.get("rms_norm_eps") or config.get("layer_norm_epsilon") or 1e-6
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def by_head(x, size):
    return x.reshape(len(x), -1, size)


def frequencies(theta, size):
    return theta ** -(np.arange(0, size, 2) / size)


def rotate(x, positions, frequencies):
    """RoPE on the first channels of each head, whose first half is paired with their second."""
    half = len(frequencies)
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * np.outer(positions, frequencies))[:, None]
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)


def attend(q, k, v, scale, window=None):
    """The queries are those of the last keys' positions."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    visible = (distance >= 0) & (distance < (window or np.inf))
    scores = np.where(visible, np.einsum("qhd,khd->hqk", q, k) * scale, -np.inf)
    return np.einsum("hqk,khd->qhd", softmax(scores), v).reshape(len(q), -1)


def grouped_attention(weights, x, config):
    """With GLM's and Qwen's norms, Qwen3-Next's gate and partial RoPE, or no RoPE, as the config says."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    q, k, v = (by_head(weights[f"{name}_proj"].linear(x), size) for name in "qkv")
    gate = 1
    if q.shape[1] == 2 * config["num_attention_heads"]:
        q, gate = q[:, 0::2], sigmoid(q[:, 1::2]).reshape(len(x), -1)
    if "q_norm" in weights:
        q, k = weights["q_norm"].norm(q, config), weights["k_norm"].norm(k, config)
    if config["model_type"] != "nemotron_h":
        rope = config | config.get("rope_parameters", {})
        angles = frequencies(rope.get("rope_theta", 10000), int(size * rope.get("partial_rotary_factor", 1)))
        q, k = rotate(q, range(len(x)), angles), rotate(k, range(len(x)), angles)
    return weights["o_proj"].linear(attend(q, k, v, size**-0.5) * gate)


def yarn(config, size):
    """The frequencies, the factor on the rotated channels, and that on all scores."""
    angles, scaling = frequencies(config["rope_theta"], size), config.get("rope_scaling")
    if not scaling:
        return angles, 1, 1

    def pair_with(turns):
        wavelength = scaling["original_max_position_embeddings"] / turns
        return size / 2 * np.log(wavelength / (2 * np.pi)) / np.log(config["rope_theta"])

    low, high = max(np.floor(pair_with(scaling["beta_fast"])), 0), np.ceil(pair_with(scaling["beta_slow"]))
    stretched = np.clip((np.arange(size // 2) - low) / (high - low), 0, 1)
    rotated, every = (1 + 0.1 * scaling[key] * np.log(scaling["factor"]) for key in ("mscale", "mscale_all_dim"))
    return angles * (1 - stretched + stretched / scaling["factor"]), rotated / every, every**2


def latent_attention(weights, x, config):
    """DeepSeek's MLA, with every key and value expanded. Its RoPE pairs neighbouring channels."""
    plain, rotary, rank = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["kv_lora_rank"]
    angles, rotary_factor, score_factor = yarn(config, rotary)

    def rotate_pairs(x):
        return rotate(np.concatenate([x[..., 0::2], x[..., 1::2]], -1), range(len(x)), angles) * rotary_factor

    q = weights["q_b_proj"].linear(weights["q_a_layernorm"].norm(weights["q_a_proj"].linear(x), config))
    q = by_head(q, plain + rotary)
    latent, shared_key = np.split(weights["kv_a_proj_with_mqa"].linear(x), [rank], -1)
    expanded = weights["kv_b_proj"].linear(weights["kv_a_layernorm"].norm(latent, config))
    k, v = np.split(by_head(expanded, plain + config["v_head_dim"]), [plain], -1)
    q = np.concatenate([q[..., :plain], rotate_pairs(q[..., plain:])], -1)
    k = np.concatenate([k, np.repeat(rotate_pairs(shared_key[:, None]), k.shape[1], axis=1)], -1)
    return weights["o_proj"].linear(attend(q, k, v, (plain + rotary) ** -0.5 * score_factor))


def mlp(weights, x, activation=silu):
    """Without a gate, it is Nemotron's squared ReLU."""
    up = weights["up_proj"].linear(x)
    inner = activation(weights["gate_proj"].linear(x)) * up if "gate_proj" in weights else np.maximum(up, 0) ** 2
    return weights["down_proj"].linear(inner)


def expert(weights, index, x):
    if index in weights:
        return mlp(weights[index], x)
    gate, up = np.split(x @ weights.array("gate_up_proj")[index].T, 2, -1)
    return (silu(gate) * up) @ weights.array("down_proj")[index].T


def mix_experts(weights, x, scores, preferences, top_k):
    chosen = preferences >= np.sort(preferences)[:, -top_k, None]
    shares = scores * chosen / (scores * chosen).sum(-1, keepdims=True)
    return sum(shares[:, index, None] * expert(weights, index, x) for index in range(scores.shape[1]))


def deepseek_experts(weights, x, config):
    """A group counts by its two best experts. Nemotron's routed experts work on a projection."""
    scores = sigmoid(weights["gate"].linear(x))
    groups = (scores + weights["gate"].array("e_score_correction_bias")).reshape(len(x), config["n_group"], -1)
    merits = np.sort(groups)[..., -2:].sum(-1)
    is_kept = merits >= np.sort(merits)[:, -config["topk_group"], None]
    preferences = np.where(is_kept[..., None], groups, -np.inf).reshape(scores.shape)
    is_latent = "fc1_latent_proj" in weights
    inputs = weights["fc1_latent_proj"].linear(x) if is_latent else x
    routed = mix_experts(weights["experts"], inputs, scores, preferences, config["num_experts_per_tok"])
    routed *= config["routed_scaling_factor"]
    return (weights["fc2_latent_proj"].linear(routed) if is_latent else routed) + mlp(weights["shared_experts"], x)


def qwen_experts(weights, x, config):
    scores = softmax(weights["gate"].linear(x))
    shared = mlp(weights["shared_expert"], x) * sigmoid(weights["shared_expert_gate"].linear(x))
    return mix_experts(weights["experts"], x, scores, scores, config["num_experts_per_tok"]) + shared


def causal_convolution(weights, x):
    taps = weights.array()[:, 0].T
    padded = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
    summed = sum(tap * padded[shift : shift + len(x)] for shift, tap in enumerate(taps))
    return silu(summed + (weights.array("bias") if "bias" in weights else 0))


def gated_delta_net(weights, x, config):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_size, size, group = config["linear_key_head_dim"], config["linear_value_head_dim"], heads // key_heads
    if "in_proj_qkvz" in weights:  # Qwen3-Next packs them key head by key head.
        packed = weights["in_proj_qkvz"].linear(x).reshape(len(x), key_heads, -1)
        parts = np.split(packed, [key_size, 2 * key_size, 2 * key_size + group * size], -1)
        parts += np.split(weights["in_proj_ba"].linear(x).reshape(len(x), key_heads, -1), 2, -1)
        q, k, v, z, b, a = (part.reshape(len(x), -1) for part in parts)
        qkv = np.concatenate([q, k, v], -1)
    else:
        qkv, z, b, a = (weights[f"in_proj_{name}"].linear(x) for name in ("qkv", "z", "b", "a"))
    q, k, v = np.split(causal_convolution(weights["conv1d"], qkv), [key_heads * key_size, 2 * key_heads * key_size], -1)
    q, k = (np.repeat(by_head(part, key_size), group, axis=1) for part in (q, k))
    q, k = (part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
    decay = np.exp(-np.exp(weights.array("A_log")) * np.logaddexp(0, a + weights.array("dt_bias")))
    state, outputs = np.zeros((heads, size, key_size)), []
    for t, value in enumerate(by_head(v, size)):
        state *= decay[t, :, None, None]
        correction = sigmoid(b[t])[:, None] * (value - np.einsum("hvk,hk->hv", state, k[t]))
        state += np.einsum("hv,hk->hvk", correction, k[t])
        outputs.append(np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(key_size))
    normed = unit_rms(np.array(outputs), config) * weights["norm"].array()
    return weights["out_proj"].linear(normed.reshape(len(x), -1) * silu(z))


def mamba2(weights, x, config):
    heads, size = config["mamba_num_heads"], config["mamba_head_dim"]
    groups, state_size = config["n_groups"], config["ssm_state_size"]
    z, mixed, step = np.split(weights["in_proj"].linear(x), [heads * size, -heads], -1)
    u, b, c = np.split(causal_convolution(weights["conv1d"], mixed), [heads * size, -groups * state_size], -1)
    b, c = (np.repeat(by_head(part, state_size), heads // groups, axis=1) for part in (b, c))
    step = np.logaddexp(0, step + weights.array("dt_bias"))
    state, outputs = np.zeros((heads, size, state_size)), []
    for t, value in enumerate(by_head(u, size)):
        state *= np.exp(-np.exp(weights.array("A_log")) * step[t])[:, None, None]
        state += np.einsum("h,hv,hk->hvk", step[t], value, b[t])
        outputs.append(np.einsum("hvk,hk->hv", state, c[t]) + weights.array("D")[:, None] * value)
    gated = (np.array(outputs).reshape(len(x), -1) * silu(z)).reshape(len(x), groups, -1)
    return weights["out_proj"].linear(unit_rms(gated, config).reshape(len(x), -1) * weights["norm"].array())


def decoder_layer(weights, x, config):
    """Of any family but Gemma. Its tensors say which parts it has."""
    if "mixer" in weights:
        mixer = weights["mixer"]
        part = mamba2 if "A_log" in mixer else deepseek_experts if "experts" in mixer else grouped_attention
        return x + part(mixer, weights["norm"].norm(x, config), config)

    normed = weights["input_layernorm"].norm(x, config)
    if "linear_attn" in weights:
        x = x + gated_delta_net(weights["linear_attn"], normed, config)
    else:
        attention = latent_attention if "kv_b_proj" in weights["self_attn"] else grouped_attention
        x = x + attention(weights["self_attn"], normed, config)
    normed = weights["post_attention_layernorm"].norm(x, config)
    if "experts" not in weights["mlp"]:
        return x + mlp(weights["mlp"], normed)
    experts = qwen_experts if "shared_expert_gate" in weights["mlp"] else deepseek_experts
    return x + experts(weights["mlp"], normed, config)


def gemma_layer(weights, x, config, kind, positions, shared, per_layer_input=None):
    """`shared` has the last keys and values of each kind of layer. One that makes its own puts them there."""
    attention, rope = weights["self_attn"], config["rope_parameters"][kind]
    size = config["global_head_dim" if kind == "full_attention" else "head_dim"]
    angles = frequencies(rope["rope_theta"], size)
    angles[int(size * rope.get("partial_rotary_factor", 1)) // 2 :] = 0

    normed = weights["input_layernorm"].norm(x, config)
    q = rotate(attention["q_norm"].norm(by_head(attention["q_proj"].linear(normed), size), config), positions, angles)
    if kind not in shared:
        k = by_head(attention["k_proj"].linear(normed), size)
        v = by_head(attention["v_proj"].linear(normed), size) if "v_proj" in attention else k
        shared[kind] = rotate(attention["k_norm"].norm(k, config), positions, angles), unit_rms(v, config)
    attended = attend(q, *shared[kind], 1, config["sliding_window"] if kind == "sliding_attention" else None)
    x = x + weights["post_attention_layernorm"].norm(attention["o_proj"].linear(attended), config)
    mixed = mlp(weights["mlp"], weights["pre_feedforward_layernorm"].norm(x, config), gelu)
    x = x + weights["post_feedforward_layernorm"].norm(mixed, config)
    if per_layer_input is not None:
        gated = gelu(weights["per_layer_input_gate"].linear(x)) * per_layer_input
        x = x + weights["post_per_layer_input_norm"].norm(weights["per_layer_projection"].linear(gated), config)
    return x * weights.array("layer_scalar")
