import pytest

from podserve.config.chips import read_slice_type
from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout, engine_roles
from podserve.config.settings import Settings, flag, parse_settings


def layout(tpu, tensor, **settings):
    return choose_layout(parse_settings({"model": "m", "tpu": tpu, "tensor_parallel_size": tensor, **settings}))


@pytest.mark.parametrize(
    ("name", "label", "chips", "devices", "hosts"),
    [
        ("v5e-8", "v5litepod-8", 8, 8, 1),
        ("v5litepod-16", "v5litepod-16", 16, 16, 4),
        ("v6e-1", "v6e-1", 1, 1, 1),
        ("V6E-256", "v6e-256", 256, 256, 64),
        ("v5p-16", "v5p-16", 8, 8, 2),
        ("tpu7x-16", "v7x-16", 8, 16, 2),
    ],
)
def test_a_slices_name_gives_its_size(name, label, chips, devices, hosts):
    tpu = read_slice_type(name)
    assert (tpu.label, tpu.chips, tpu.devices, tpu.hosts) == (label, chips, devices, hosts)


def test_a_stage_is_one_host_or_a_whole_slice():
    assert [layout("v6e-16", tensor).hosts for tensor in (1, 4, 16)] == [1, 1, 4]
    assert layout("v6e-16", 8, data_parallel_size=2).hosts == 4
    assert [layout("v6e-8", 8, hosts_per_stage=hosts).devices_per_host for hosts in (None, 2)] == [8, 4]


@pytest.mark.parametrize(
    ("tpu", "tensor", "hosts", "said"),
    [
        ("v6e-16", 8, None, "the whole slice of 16 devices, or up to 4 on one host"),
        ("v6e-16", 16, 1, "the whole slice of 16 devices"),
        ("v6e-16", 8, 2, "cannot span 2 hosts"),
        ("v9-8", 1, None, "not a slice type"),
        ("v6e", 1, None, "not a slice type"),
        ("v5p-7", 1, None, "no slice v5p-7"),
        (None, 2, 4, "4 hosts cannot share"),
    ],
)
def test_other_stages_are_refused(tpu, tensor, hosts, said):
    with pytest.raises(SetupError, match=said):
        layout(tpu, tensor, hosts_per_stage=hosts)


@pytest.mark.parametrize("given", [{"pipeline_parallel_size": 2}, {"speculative_config": {"method": "ngram"}}])
def test_an_engine_that_cannot_repeat_steps_says_why(given):
    with pytest.raises(SetupError, match=f"--num-scheduler-steps cannot go with {flag(*given)}"):
        engine_roles(Settings(model="any", num_scheduler_steps=4, **given))


def test_only_a_decode_engine_repeats_steps():
    roles = engine_roles(
        Settings(model="any", num_scheduler_steps=4, prefill_engines=1, prefill_pipeline_parallel_size=2)
    )
    assert {role: settings.num_scheduler_steps for role, settings in roles.items()} == {"decode": 4, "prefill": 1}
