"""A written Serve file, started as it is on a cluster with an imitated TPU host."""

import subprocess
import sys
from pathlib import Path

import psutil

from podserve.cluster.launcher.files import write_launch_files
from podserve.config.settings import parse_settings
from support import eventually
from support.clusters import Cluster
from support.servers import KEY, Server
from support.stores import HUB_TOKEN, Store


def test_a_written_serve_file_serves_with_the_secrets_of_its_nodes(small, checkpoints, tmp_path):
    server = Server()
    given = {"model": "owner/gated", "served_model_name": "model", "port": server.port, "tpu": "v5p-16"}
    # `small` names a local compile cache, which takes the bucket's place.
    settings = parse_settings(small | given | {"max_num_seqs": 1, "max_num_batched_tokens": 4})
    write_launch_files(tmp_path, settings, spot=False)
    assert "gs://" not in (tmp_path / "serve.yaml").read_text()
    with Store(checkpoints["llama"]) as hub, Cluster() as cluster:
        cluster.environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": HUB_TOKEN, "PODSERVE_API_KEY": KEY}
        cluster.add()
        cluster.add_tpu_host("slice", 0)
        # `serve deploy` hands the file to the same call, through the dashboard, which would query cloud metadata.
        command = [Path(sys.executable).with_name("serve"), "run", "serve.yaml", "--non-blocking"]
        subprocess.run([*command, "-a", cluster.address], env=cluster.environment, cwd=tmp_path, check=True)
        eventually(server.healthy, seconds=300)
        server.check("llama")
        assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
        engine = server.engine()
        slices = [psutil.Process(process["pid"]).environ().get("TPU_NAME") for process in (engine, *engine["workers"])]
        assert slices == [None, "slice"]
