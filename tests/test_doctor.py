import pykvweb as kv
from pykvweb.cli.main import main
from pykvweb.measure import doctor


async def test_a_sound_device_passes_on_every_route(tuned):
    before = tuned.allocated_bytes
    report = await kv.doctor(tuned)
    assert report.passed, report
    names = " ".join(check.name for check in report.checks)
    assert all(word in names for word in ("decode-subgroup", "prefill", "unfused", "q3", "paged", "ring", "sampling"))
    assert tuned.allocated_bytes == before


def test_a_device_that_does_no_work_fails(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_LOSS", {"f16": 1e-3})
    monkeypatch.setattr(kv.Device, "submit", lambda device, recordings: None)
    assert main(["doctor", "--backend", "native", "--baseline"]) == 1
    printed = capsys.readouterr().out
    assert "FAIL f16, contiguous: append" in printed
    assert "FAIL model: decode" in printed
