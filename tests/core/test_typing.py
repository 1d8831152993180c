import subprocess
import sys
from pathlib import Path

PROGRAM = """
import unijob

@unijob.job(queue=lambda order_id, timeout: "mail", retry=unijob.Retry(on=OSError, wait=lambda n, error: 2.0**n))
def receipt(order_id: int, timeout: str = "") -> bytes: return b""

@unijob.job
async def bare(name: str) -> None: ...

result: bytes = receipt(1)
receipt.using(wait=1.5).enqueue(1, timeout="an argument").id.upper()
receipt.enqueue("1")  # wrong
receipt.using(priority=0).prepare()  # wrong
receipt.using(wiat=1)  # wrong
bare.enqueue(name=1)  # wrong
unijob.chain(unijob.group(receipt.prepare(n) for n in [1]), bare.prepare(unijob.PREVIOUS)).enqueue().id.upper()
unijob.chain(receipt)  # wrong
"""


def test_a_type_checker_sees_a_jobs_arguments(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", tmp_path, tmp_path / "program.py"]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False).stdout

    flagged = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert flagged == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, output
