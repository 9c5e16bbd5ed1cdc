from podserve.worker.models.registry import MODELS, model_class
from support import CHECKPOINTS, ROOT
from support.models import config_of, from_config


def test_every_family_has_a_small_checkpoint():
    """So it is compared with transformers."""
    assert {type(from_config(config_of(name)).network) for name in CHECKPOINTS} == set(map(model_class, MODELS))


def test_the_manual_names_every_model_type():
    (page,) = (ROOT / "docs").rglob("models.md")
    assert not [name for name in MODELS if f"`{name}`" not in page.read_text()]
