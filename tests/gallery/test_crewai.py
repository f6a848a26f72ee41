"""Apart from the other examples, so that its long build runs beside theirs."""

import pytest

from sim.model_api import LABEL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


async def test_the_writer_reports_what_the_analysts_tool_found(clone, run):
    folder = clone("crewai")
    result = await run(folder)
    review = (folder / "out" / "review.md").read_text()
    assert "Recommend whether to keep Example Paper." in review
    assert f"{LABEL} The tools said: 2 of 5 deliveries were late, by up to 9 days." in review
    assert result.stdout.decode().strip() == review.strip()
    assert result.stderr == b""
