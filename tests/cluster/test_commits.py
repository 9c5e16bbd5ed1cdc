"""What a Serve file's application hands to its replicas. test_fleets.py replaces some on a real cluster."""

import json
import os
import subprocess
import sys

from support import FEATURES
from support.stores import COMMIT, Store

BUILD = """
import sys
from podserve.cluster import loopback
loopback.confine_ray()
from podserve.cluster import build_app

for model in ("owner/model", sys.argv[1]):
    arguments = {"model": model, "lora-modules": "mine=owner/adapter", "speculative-config": {"model": "owner/draft"}}
    _, settings, _, engine = build_app(arguments)._bound_deployment.init_args
    print(settings.model_dump_json())
    print(engine._bound_deployment.init_args[1].model_dump_json())
"""


def test_every_replica_gets_commits_for_the_model_its_adapters_and_its_draft(checkpoints, tmp_path):
    with Store(checkpoints["deep"]) as hub:
        hub.files["adapter_config.json"] = min(FEATURES.glob("adapters/*/adapter_config.json")).read_bytes()
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        output = subprocess.check_output([sys.executable, "-c", BUILD, checkpoints["deep"]], env=os.environ | variables)
    replicas = [json.loads(line) for line in output.splitlines()]
    assert [settings["revision"] for settings in replicas] == [COMMIT, COMMIT, None, None]
    for settings in replicas:
        assert settings["lora_modules"] == [f"mine=owner/adapter@{COMMIT}"]
        assert settings["speculative_config"]["revision"] == COMMIT
