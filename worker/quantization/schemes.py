"""Gives each of a model's matrices its scheme: by the user's preset or rules, or else as the checkpoint has it."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence

from podserve.config.errors import SetupError
from podserve.config.parallel import Layout
from podserve.config.quantization import METHODS, MIXED_EXPERTS, PRESETS, QuantizationChoice, Rule, Scheme
from podserve.worker.layers.weights import Role
from podserve.worker.loader.parameters import Parameter
from podserve.worker.quantization.formats.base import CheckpointFormat

log = logging.getLogger(__name__)

Schemes = Mapping[str, Scheme | None]  # by the path of a matrix

# Other matrices are quantized only by a rule that singles them out.
USUALLY_QUANTIZED = (Role.PROJECTION, Role.EXPERTS, Role.PER_HEAD)


def assign_schemes(
    parameters: Sequence[Parameter], choice: QuantizationChoice, format: CheckpointFormat
) -> list[Parameter]:
    if isinstance(choice, str) and choice in METHODS and format.method not in METHODS[choice]:
        raise SetupError(
            f"--quantization {choice} is for checkpoints that are stored so, and this one is not. Leave the flag out, "
            f"or give one of {', '.join(PRESETS)}."
        )
    usual = [parameter for parameter in parameters if parameter.spec.role in USUALLY_QUANTIZED]
    stored = {parameter.path: _stored_scheme(parameter, format) for parameter in usual} if format.method else {}
    for head in filter(_is_own_head, parameters):
        if format.names_module(head.module):  # Any other stays in --dtype, as most checkpoints have it.
            stored[head.path] = _stored_scheme(head, format)
    chosen: Schemes = {}
    if isinstance(choice, tuple):
        chosen = _by_rules(parameters, choice)
    elif choice in PRESETS:
        chosen = {matrix.path: _by_preset(choice, matrix, stored.get(matrix.path), format) for matrix in usual}
        if choice == "none":
            chosen = dict.fromkeys([*chosen, *stored])

    assigned = []
    for parameter in parameters:
        path = parameter.path
        scheme = chosen[path] if path in chosen else stored.get(path)
        assigned.append(dataclasses.replace(parameter, scheme=scheme, as_stored=path in stored and path not in chosen))
    _warn_of_small_groups(assigned)
    return assigned


def assign_head_schemes(
    head: Sequence[Parameter], target: Sequence[Parameter], choice: QuantizationChoice, format: CheckpointFormat
) -> list[Parameter]:
    """For a checkpoint's own prediction layers. Rules are written for all of it, and so are judged on all of it."""
    apart = [dataclasses.replace(parameter, path=f"head.{parameter.path}") for parameter in head]
    assigned = assign_schemes([*target, *apart], choice, format)[len(target) :]
    return [dataclasses.replace(new, path=old.path) for new, old in zip(assigned, head, strict=True)]


def _modules(parameter: Parameter, all_experts: bool = False) -> list[str]:
    """What the checkpoint calls the parts of a matrix. Unless `all_experts`, the first expert stands for all."""
    names = parameter.tensors() if all_experts else (name.replace("#", "0") for name in parameter.source.names)
    return [name.removesuffix(".weight") for name in names]


def _stored_scheme(parameter: Parameter, format: CheckpointFormat) -> Scheme | None:
    schemes = {format.expected_scheme(module) for module in _modules(parameter)}
    return parameter.servable(schemes.pop()) if len(schemes) == 1 else None


def _is_own_head(parameter: Parameter) -> bool:
    return parameter.module == "lm_head" and parameter.is_matrix and not parameter.tied_to


def _by_preset(name: str, parameter: Parameter, stored: Scheme | None, format: CheckpointFormat) -> Scheme | None:
    scheme = PRESETS[name]
    if name == "deepseek-mixed":
        if parameter.spec.role != Role.EXPERTS and "shared_expert" not in parameter.path:
            return scheme
        # A checkpoint that has groups of its own for each output keeps their size.
        sizes = (group.scheme.group_size for group in format.groups if group.block_height == 1)
        return dataclasses.replace(MIXED_EXPERTS, group_size=next(filter(None, sizes), MIXED_EXPERTS.group_size))
    if scheme and stored and scheme.weights == stored.weights:  # To quantize them again would only add error.
        return dataclasses.replace(stored, activations=None if stored.asymmetric else scheme.activations)
    return scheme


def _by_rules(parameters: Sequence[Parameter], rules: Sequence[Rule]) -> Schemes:
    matrices = [parameter for parameter in parameters if parameter.is_matrix]
    modules = {matrix.path: _modules_for_rules(matrix, rules) for matrix in matrices}
    usual_modules: set[str] = set()
    for matrix in matrices:
        if matrix.spec.role in USUALLY_QUANTIZED:
            usual_modules.update(modules[matrix.path])
    broad_rules = {rule for rule in rules if any(map(rule.matches, usual_modules))}

    def first_rule(module: str) -> Rule | None:
        """A broad rule passes over routers, and over the embedding and the LM head unless it spells out their names."""
        spelling = module if "layers" in module else module.rpartition(".")[2]
        for rule in rules:
            reaches = module in usual_modules or rule not in broad_rules or spelling in rule.module_path
            if reaches and rule.matches(module):
                return rule
        return None

    matched: dict[str, dict[str, Rule | None]] = {}  # by the path of a matrix, and then by module
    used: set[Rule | None] = set()
    for path, names in modules.items():
        matched[path] = {module: first_rule(module) for module in names}
        used.update(matched[path].values())
    for index, rule in enumerate(rules):
        if rule not in used or rule in rules[:index]:
            _check_idle_rule(f"--quantization: rule {index + 1} ({rule.module_path})", rule, parameters)
    return {path: _agreed_scheme(by_module) for path, by_module in matched.items() if any(by_module.values())}


def _modules_for_rules(matrix: Parameter, rules: Sequence[Rule]) -> list[str]:
    """Checkpoints have experts one by one or stacked, so a rule may name them in either way."""
    modules, stacked = _modules(matrix, all_experts=True), matrix.source.stacked.removesuffix(".weight")
    if stacked and any(rule.matches(stacked) and not any(map(rule.matches, modules)) for rule in rules):
        return [stacked]
    return modules


def _agreed_scheme(rules: Mapping[str, Rule | None]) -> Scheme | None:
    schemes = {module: rule.scheme if rule else None for module, rule in rules.items()}
    first, *others = schemes
    for other in others:
        if schemes[other] != schemes[first]:
            raise SetupError(f"--quantization: {first} and {other} are served as one matrix. Give both the same rule.")
    return schemes[first]


def _check_idle_rule(named: str, rule: Rule, parameters: Sequence[Parameter]) -> None:
    """The only rule that may decide nothing is one that leaves norms alone, as Qwix's files often have."""
    matrices = [parameter for parameter in parameters if parameter.is_matrix]
    if any(rule.matches(module) for matrix in matrices for module in _modules(matrix, all_experts=True)):
        raise SetupError(f"{named} matches only what earlier rules took. The first match wins, so move it up.")
    norms = (module for parameter in parameters if "norm" in parameter.path for module in _modules(parameter))
    if not any(map(rule.matches, norms)):
        last_layer = max(matrix.layer or 0 for matrix in matrices)
        examples = ", ".join(_modules(matrix)[0] for matrix in matrices if matrix.layer == last_layer)
        raise SetupError(f"{named} matches nothing. It must match a whole name, such as {examples}.")
    if rule.scheme:
        raise SetupError(f"{named} matches only norms, which are never quantized.")


def _warn_of_small_groups(parameters: Sequence[Parameter]) -> None:
    for parameter in dict.fromkeys(parameter.anonymous() for parameter in parameters if parameter.scheme):
        shape = parameter.spec.shape
        if parameter.scheme and parameter.bytes_on_device(Layout()) >= 2 * math.prod(shape):
            message = "Groups of %s in %d inputs need so many scales that they save nothing against bfloat16."
            log.warning(message, parameter.scheme.group_size, shape[-1])
            return
