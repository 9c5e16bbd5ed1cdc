"""Each family's patches for any preprocessor config, against transformers reading the same file."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from podserve.api.frontend import Frontend
from podserve.api.multimodal.encoded_image import Size
from podserve.config.errors import SetupError
from podserve.config.settings import parse_settings
from support import FEATURES, edit_json
from support.api import measure_decoding
from support.api.images import GEMMA, IDEFICS, noise, saved, true_pixels


@pytest.mark.parametrize(
    "changes",
    [
        {"size": {"longest_edge": 70}},
        {"size": {"longest_edge": 11}, "resample": 3},
        {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.25},
        {"do_resize": False, "do_normalize": False},
    ],
    ids=str,
)
def test_any_shape_is_counted_and_split_as_by_transformers(copied, changes):
    folder = copied(IDEFICS)
    edit_json(folder / "preprocessor_config.json", **changes)
    processor = Frontend(parse_settings({"model": str(folder)})).images.processor
    for size in [(5, 5), (16, 16), (17, 16), (200, 4), (4, 200), (33, 47), (49, 48), (101, 67)]:
        image = noise(*size)
        truth = true_pixels(folder, IDEFICS, [saved(image)])
        assert np.array_equal(processor.patches(np.asarray(image)), truth)
        layout = processor.layout(Size(*size))
        assert processor.prompt_text(layout).count("<image>") == 4 * layout.patches == 4 * len(truth)


@pytest.mark.parametrize("changes", [{"do_pan_and_scan": True}, {"size": {"height": 8, "width": 8}}, {"resample": 9}])
def test_preprocessing_that_we_lack_is_refused_at_start_up(copied, changes):
    folder = copied(GEMMA)
    edit_json(folder / "preprocessor_config.json", **changes)
    with pytest.raises(SetupError, match=f"{next(iter(changes))}.*--language-model-only"):
        Frontend(parse_settings({"model": str(folder)}))
    Frontend(parse_settings({"model": str(folder), "language_model_only": True}))


def test_an_api_server_decodes_within_what_it_reserves_and_without_jax(tmp_path):
    """The estimate rests on how many copies transformers makes, which an upgrade may change."""
    Image.new("RGB", (4000, 4000), "red").save(tmp_path / "image.jpg")
    command = [sys.executable, measure_decoding.__file__, FEATURES / IDEFICS, tmp_path / "image.jpg"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["reserved"] / 2 < report["taken"] <= report["reserved"]
    assert "jax" not in report["modules"]
