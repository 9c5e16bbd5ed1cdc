"""A written Serve file, started as it is on a cluster with an imitated TPU host."""

import psutil
import pytest

from podserve.cluster.launcher.files import write_launch_files
from podserve.config.settings import parse_settings
from support import eventually
from support.clusters import FEWEST_PROGRAMS, Cluster
from support.servers import KEY, Server
from support.stores import HUB_TOKEN, Store

pytestmark = pytest.mark.cluster


def test_a_written_serve_file_serves_with_the_secrets_of_its_nodes(small, checkpoints, tmp_path):
    server = Server()
    given = {"model": "owner/gated", "served_model_name": "model", "port": server.port, "tpu": "v5p-16"}
    # `small` names a local compile cache, which takes the bucket's place.
    settings = parse_settings(small | given | FEWEST_PROGRAMS)
    write_launch_files(tmp_path, settings, spot=False)
    assert "gs://" not in (tmp_path / "serve.yaml").read_text()
    with Store(checkpoints["llama"]) as hub, Cluster() as cluster:
        cluster.environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": HUB_TOKEN, "PODSERVE_API_KEY": KEY}
        cluster.add()
        cluster.add_tpu_host("slice", 0)
        cluster.deploy_file(tmp_path / "serve.yaml")
        eventually(server.healthy, seconds=300)
        server.check("llama")
        assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
        engine = server.engine()
        slices = [psutil.Process(process["pid"]).environ().get("TPU_NAME") for process in (engine, *engine["workers"])]
        assert slices == [None, "slice"]
