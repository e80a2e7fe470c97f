import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from duplexfleet_ops.launch import die_with_parent
from duplexfleet_ops.launch.child import Child


async def test_starting_one_finalizes_nothing_that_another_thread_holds(tmp_path):
    own_pid, held = os.getpid(), threading.local()

    class Scaler:
        def __del__(self):
            if os.getpid() != own_pid:
                (tmp_path / "finalized").touch()

    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lambda: setattr(held, "scaler", Scaler())).result()
        child = Child("touch", ["touch", str(tmp_path / "ran")], os.environ)
        await child.exited()
    assert (child.status, list(tmp_path.iterdir())) == (0, [tmp_path / "ran"])


async def test_a_program_that_cannot_run_is_named(tmp_path, capfd):
    child = Child("missing", [str(tmp_path / "missing")], os.environ)
    await child.exited()
    assert child.status == 1
    assert f"cannot run {tmp_path}/missing: No such file" in capfd.readouterr().err


def test_nothing_runs_for_a_parent_that_has_died_already(tmp_path):
    for name, parent_pid in {"ours": os.getpid(), "orphan": os.getppid()}.items():
        script = sys.executable, die_with_parent.__file__, str(parent_pid)
        subprocess.run([*script, "touch", tmp_path / name], check=True)
    assert list(tmp_path.iterdir()) == [tmp_path / "ours"]
