"""What the VM backends refuse before anything boots."""

import pytest

import enclave
from enclave import BadInput, Runner, VmOptions
from tests.agents import write_agent


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"vm": VmOptions(cpus=1)}, "Add --backend vm"),
        ({"backend": "vm", "vm": VmOptions(at="10.0.0.4")}, "refuses a rented VM's evidence"),
    ],
)
def test_options_that_cannot_go_together(options, why):
    with pytest.raises(BadInput, match=why):
        Runner(dev=True, **options)


@pytest.mark.slow
async def test_each_faulty_option_is_named(tmp_path):
    manifest = write_agent(tmp_path / "a", attestation={"tpm": False})
    bundle = (await enclave.build(manifest, tmp_path / "bundle", dev=True)).path
    for backend, vm, why in [
        ("vm", VmOptions(cpus=0), "1 to 255 processors"),
        ("vm", VmOptions(memory=2**40), "this machine has"),
        ("vm", VmOptions(firmware=tmp_path / "absent"), "Check --vm-firmware"),
        ("vm", VmOptions(image=tmp_path), "image.json|qemu"),
        ("vm-snp", None, "simulated broker refuses"),
    ]:
        async with Runner(dev=True, backend=backend, vm=vm) as runner:
            with pytest.raises(enclave.Problem, match=why):
                await runner.run(bundle)
