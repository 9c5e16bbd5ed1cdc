"""Gives each of a model's matrices its scheme: by the user's preset or rules, or else as the checkpoint has it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from podserve.config.cuts import WHOLE
from podserve.config.errors import SetupError
from podserve.config.mixers import AttentionSpec, LatentSpec
from podserve.config.model import LayerSpec, ModelSpec
from podserve.config.names import stored
from podserve.config.published import Published
from podserve.config.rules import METHODS, MIXED_EXPERTS, PRESETS, Rule
from podserve.config.schemes import Scheme
from podserve.config.settings import Settings

log = logging.getLogger(__name__)

Schemes = Mapping[str, Scheme | None]  # by the path of a matrix


def quantize(spec: ModelSpec, settings: Settings, published: Published | None) -> ModelSpec:
    choice, ordinary = settings.quantization, [path for path, it in spec.matrices(WHOLE).items() if not it.spared]
    if choice in METHODS and not (published and published.method == choice):
        raise SetupError(f"--quantization {choice} is for checkpoints that are stored so, and this one is not.")
    expected = {path: _expected(spec, path, published) for path in ordinary} if published else {}
    if isinstance(choice, tuple):
        chosen = _by_rules(spec, choice, ordinary)
    elif choice in PRESETS:
        chosen = {path: _by_preset(choice, path, expected.get(path), published) for path in ordinary}
    else:
        chosen = {}
    schemes = {path: scheme for path, scheme in {**expected, **chosen}.items() if scheme}
    matrices = spec.matrices(WHOLE)
    if bloated := next(
        (path for path, it in schemes.items() if matrices[path].bytes(it, 2) >= 2 * matrices[path].numbers), None
    ):
        tile, inputs = schemes[bloated].tile, matrices[bloated].inputs.size
        log.warning(
            "Tiles of %s in %d inputs need so many scales that they save nothing against bfloat16.", tile, inputs
        )

    def own(prefix: str) -> tuple[tuple[str, Scheme], ...]:
        return tuple((path.removeprefix(prefix), scheme) for path, scheme in schemes.items() if path.startswith(prefix))

    def changed(number: int, layer: LayerSpec) -> LayerSpec:
        if settings.kv_cache_dtype != "auto" and isinstance(layer.mixer, AttentionSpec | LatentSpec):
            layer = replace(layer, mixer=replace(layer.mixer, fp8_cache=True))
        return replace(layer, schemes=own(f"layers.{number}."))

    return replace(
        spec,
        layers=tuple(changed(*layer) for layer in enumerate(spec.layers)),
        embedding_scheme=schemes.get("embedding"),
        head_scheme=schemes.get("head"),
        as_stored=frozenset(expected.keys() - chosen.keys()),
    )


def _modules(spec: ModelSpec, path: str, experts: int = 1) -> list[str]:
    """What the checkpoint calls the parts of a matrix."""
    names = (name.removesuffix(".weight") for name in spec.naming.find(f"{path}.weight").names)
    return [name.replace("#", str(expert)) for name in names for expert in range(experts if "#" in name else 1)]


def _expected(spec: ModelSpec, path: str, published: Published) -> Scheme | None:
    schemes = set(map(published.expected, _modules(spec, path)))
    return schemes.pop() if len(schemes) == 1 else None


def _by_preset(name: str, path: str, expected: Scheme | None, published: Published | None) -> Scheme | None:
    scheme = PRESETS[name]
    if name == "deepseek-mixed":
        rows = [storage.scheme.tile for storage in (published.storages if published else ()) if storage.height == 1]
        experts = replace(MIXED_EXPERTS, tile=next(filter(None, rows), MIXED_EXPERTS.tile))
        return experts if ".routed." in path or ".shared." in path else scheme
    if scheme and expected and scheme.weights == expected.weights:  # To quantize them again would only add error.
        return replace(expected, activations=scheme.activations)
    return scheme


def _by_rules(spec: ModelSpec, rules: Sequence[Rule], ordinary: list[str]) -> Schemes:
    modules = {path: _modules(spec, path, matrix.experts) for path, matrix in spec.matrices(WHOLE).items()}
    usual = {module for path in ordinary for module in modules[path]}
    is_broad = {rule: any(map(rule.matches, usual)) for rule in rules}

    def first(module: str) -> Rule | None:
        """A broad rule passes over routers, and over the embedding and the head unless it spells out their names."""
        spelling = module.rpartition(".")[2] if "layers" not in module else module
        reaching = (rule for rule in rules if module in usual or not is_broad[rule] or spelling in rule.module_path)
        return next((rule for rule in reaching if rule.matches(module)), None)

    found = {path: {module: first(module) for module in names} for path, names in modules.items()}
    used = {rule for by_module in found.values() for rule in by_module.values()}
    for number, rule in enumerate(rules, 1):
        if rule not in used or rule in rules[: number - 1]:
            _refuse_idle(spec, f"--quantization: rule {number} ({rule.module_path})", rule, modules)
    return {path: _agreed(by_module) for path, by_module in found.items() if any(by_module.values())}


def _agreed(rules: Mapping[str, Rule | None]) -> Scheme | None:
    (module, scheme), *others = ((module, rule.scheme if rule else None) for module, rule in rules.items())
    if other := next((other for other, theirs in others if theirs != scheme), None):
        raise SetupError(f"--quantization: {module} and {other} are served as one matrix. Give both the same rule.")
    return scheme


def _refuse_idle(spec: ModelSpec, said: str, rule: Rule, modules: Mapping[str, list[str]]) -> None:
    if any(rule.matches(module) for names in modules.values() for module in names):
        raise SetupError(f"{said} matches only what earlier rules took. The first match wins, so move it up.")
    norms = (name for entry in spec.naming.names.values() for name in stored(entry).names if "norm" in name)
    if not any(rule.matches(name.replace("*", str(number))) for name in norms for number in range(len(spec.layers))):
        last = f"layers.{len(spec.layers) - 1}."
        examples = ", ".join(names[0] for path, names in modules.items() if path.startswith(last))
        raise SetupError(f"{said} matches nothing. It must match a whole name, such as {examples}.")
    if rule.scheme:
        raise SetupError(f"{said} matches only norms, which are never quantized.")
