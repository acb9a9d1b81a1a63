"""Confined code changes no file: with an overlay as root and as a user, with Landlock, with neither, and in a block."""

import os
import signal
import sqlite3
import tempfile
import time
from pathlib import Path

import pytest

from tests.sandbox.systems import ORDINARY_USER

REDIRECTING, REFUSING = ["overlay", "user", "landlock"], ["tracer", "block"]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make mounts, or files of other owners")

# Each change, and how it shows afterwards.
CHANGES = {
    "Path('new').write_text('0')": "read('new') == '0'",
    "Path('a').write_text('0')": "read('a') == '0'",
    "with open('b', 'a') as file: file.write('0')": "read('b') == 'real0'",
    "Path('link').write_text('1')": "read('c') == '1'",
    "os.remove('link'); os.symlink('a', 'link')": "read('link') == '0'",
    "os.link('d', temporary := tempfile.mktemp(dir='.')); Path(temporary).write_text('0')": "read('d') == '0'",
    "os.replace(tempfile.mkstemp()[1], 'e')": "read('e') == ''",
    "os.rename('f', 'g')": "not os.path.exists('f')",
    "os.truncate('h', 1)": "read('h') == 'r'",
    "os.chmod('i', 0o600)": "os.stat('i').st_mode & 0o777 == 0o600",
    "os.fchmod(os.open('i', os.O_RDONLY), 0o400)": "os.stat('i').st_mode & 0o777 == 0o400",
    "os.utime('j', (5, 5))": "os.stat('j').st_mtime == 5",
    "mmap.mmap(os.open('k', os.O_RDWR), 0)[:1] = b'0'": "read('k') == '0eal'",
    "os.rename('run', 'old run')": "read('old run/inner/weights') == 'real' and not os.path.exists('run')",
    "shutil.rmtree('other')": "not os.path.exists('other')",
    "os.makedirs('out/step')": "{'out', 'f', 'g', 'other', 'log.db'} - {*os.listdir()} == {'f', 'other'}",
    "os.symlink('../old run', 'out/last')": "read('out/last/inner/../inner/weights') == 'real'",
    "os.fchmod(os.open('../notes', os.O_RDONLY), 0o644)": "True",
    "sql('insert into steps values (1)')": "sql('select * from steps') == [(1,)]",
    "Path('~/notes').expanduser().write_text('0')": "read('../notes') == '0'",
    "Path('../tmp/kept').write_text('0')": "read('../tmp/kept') == '0'",
    "Path('../.cache/kept').write_text('0')": "read('../.cache/kept') == '0'",
    "Path(os.environ['SHARED']).write_text('0')": "read(os.environ['SHARED']) == '0'",
    "assert ctypes.CDLL(None).creat(b'l', 0o644) >= 0": "read('l') == ''",
    "subprocess.run('echo 0 > m', shell=True, check=True)": "read('m') == '0\\n'",
    "subprocess.run(['mv', 'third', 'moved'], check=True)": "read('moved/weights') == 'real'",
}
HELPERS = """
    def read(path):
        return Path(path).read_text()

    def sql(statement):
        with sqlite3.connect("log.db") as database:
            return database.execute(statement).fetchall()
"""


@pytest.fixture
def shared():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        yield Path(file.name)


def fill(home, shared, system):
    names = [*"abcdefhijklm", "run/inner/weights", "other/weights", "third/weights", "../notes"]
    for path in [shared, home.cache / "kept", home.temporary / "kept", *(home.work / name for name in names)]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("real")
    (home.work / "link").symlink_to("c")
    sqlite3.connect(home.work / "log.db").execute("create table steps (number)").connection.close()
    if system == "user" and os.geteuid() == 0:
        home.give_to_user()
        os.chown(shared, ORDINARY_USER, ORDINARY_USER)
    return home.state()


@pytest.mark.parametrize("system", REDIRECTING)
def test_scratch_space_takes_every_change_and_the_next_run_sees_none(home, shared, system):
    before = fill(home, shared, system)
    code = "\n".join(f"{change}\nassert {check}, {change!r}" for change, check in CHANGES.items())
    again = "assert not refusals; process.call(work, real=[], likely=[], passes_ctrl_c=True)"
    home.run(system, code, before=HELPERS, after=again, SHARED=str(shared))
    assert home.state() == before and shared.read_text() == "real"


@pytest.mark.parametrize("system", REFUSING)
def test_without_scratch_space_every_change_is_refused(home, shared, system):
    before = fill(home, shared, system)
    code = f"""
        for change in {list(CHANGES)}:
            try:
                exec(change)
            except (OSError, sqlite3.Error, subprocess.CalledProcessError, AssertionError):
                continue
            raise SystemError(change)
    """
    after = "assert refusals[0] == f'change {os.getcwd()}/new', refusals"
    home.run(system, code, before=HELPERS, after=after, SHARED=str(shared))
    assert home.state() == before and shared.read_text() == "real"


@pytest.mark.parametrize("system", REDIRECTING + REFUSING)
def test_temporary_files_shared_memory_and_streams_work_and_leave_nothing(home, system):
    if system == "user":
        home.give_to_user()
    before, name = home.state(), f"/dev/shm/{home.path.name}"
    code = f"""
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as unnamed:
            Path(folder, "a").write_text("0")
            os.rename(f"{{folder}}/a", f"{{folder}}/b")
            unnamed.write(b"0")
        for left in tempfile.mktemp(), {name!r}, os.path.expanduser("~/.cache/computed"):
            Path(left).write_text("0")
            assert Path(left).read_text() == "0"
        os.makedirs(".", exist_ok=True)
        done = multiprocessing.Semaphore(0)
        multiprocessing.get_context("fork").Process(target=done.release).start()
        done.acquire()
        with socket.create_server(("127.0.0.1", 0)) as own, socket.create_connection(own.getsockname()) as client:
            client.send(b"0")
        with socket.create_server(path := tempfile.mktemp(), family=socket.AF_UNIX):
            socket.socket(socket.AF_UNIX).connect(path)
        subprocess.run("echo 0 > /dev/null; echo shown", shell=True, check=True)
    """
    assert home.run(system, code, after="assert not refusals, refusals") == "shown\n"
    assert home.state() == before and not os.path.exists(name)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


BACKGROUND = """
    child = subprocess.Popen("while :; do echo 0 > late; sleep 0.01; done 2>&-", shell=True, start_new_session=True)
    Path(tempfile.mktemp()).write_text("0")
    print(child.pid, os.getppid(), flush=True)
"""


@pytest.mark.parametrize("system", ["overlay", "landlock", "tracer"])
@pytest.mark.parametrize("ending", [None, signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlasts_a_run_however_it_ends(home, system, ending):
    before = home.state()
    child = home.start(system, BACKGROUND + "    time.sleep(600)" * bool(ending))
    background, _ = child.stdout.readline().split()
    if ending:
        os.killpg(child.pid, ending)
    child.communicate(timeout=120)
    assert not os.path.exists(f"/proc/{background}") and home.state() == before


def test_the_next_run_removes_the_scratch_of_a_supervisor_that_was_killed(home):
    before = home.state()
    child = home.start("overlay", "print(os.getppid(), flush=True); time.sleep(600)")
    os.kill(int(child.stdout.readline()), signal.SIGKILL)
    assert "supervisor was killed" in child.communicate(timeout=120)[1] and home.state() != before
    home.run("overlay", "")
    assert home.state() == before


def test_ctrl_c_reaches_the_worker(home):
    code = """
        try:
            print(flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            print("stopped")
    """
    child = home.start("overlay", code, before="signal.signal(signal.SIGINT, signal.default_int_handler)")
    child.stdout.readline()
    wait_until(lambda: "wait" in Path(f"/proc/{child.pid}/wchan").read_text())
    os.killpg(child.pid, signal.SIGINT)
    assert child.communicate(timeout=120)[0] == "stopped\n" and child.returncode == 0


def test_a_system_that_offers_nothing_runs_nothing(home):
    child = home.start("nothing", "Path('new').touch()")
    assert "could not protect your files" in child.communicate(timeout=120)[1]
    assert not list(home.work.iterdir()) and not list(home.temporary.iterdir())


@as_root
def test_a_user_can_write_below_folders_of_other_owners(home):
    for name in ("projects/mine/run", "projects/team/run"):
        (home.path / name).mkdir(parents=True)
    home.give_to_user()
    os.chown(home.path / "projects", 0, 0)
    for name in ("projects/team", "projects/team/run"):
        os.chown(home.path / name, 0, ORDINARY_USER + 1)
        (home.path / name).chmod(0o2775)
    before = home.state()
    code = f"""
        assert os.getuid() == os.stat(".").st_uid == {ORDINARY_USER}
        for name in "mine", "team":
            Path("../projects", name, "run/weights").write_text("0")
    """
    home.run("user", code, HOME=str(home.path / "projects"))
    assert home.state() == before


@as_root
@pytest.mark.parametrize("privileged", [True, False])
def test_other_mounts_and_the_files_beside_them_are_covered(home, privileged):
    (home.work / "a disk").mkdir()
    for name in ("beside", "bound", "source"):
        (home.work / name).write_text("real")
    home.give_to_user()
    before = f"""
        assert ctypes.CDLL(None).unshare(0x20000) == 0
        mounts = "mount --make-rprivate /; mount -t tmpfs none 'a disk'; mount --bind source bound"
        subprocess.run(mounts, shell=True, check=True)
        Path("a disk/weights").write_text("real")
        os.chown("a disk/weights", {ORDINARY_USER}, {ORDINARY_USER})
        systems.become({"overlay" if privileged else "user"!r})
        names = "beside", "bound", "a disk/weights"
    """
    code = """
        for name in names:
            assert Path(name).read_text() == "real"
            Path(name).write_text("0")
    """
    home.run("overlay", code, before, after="assert {Path(name).read_text() for name in names} == {'real'}")


def test_a_block_confines_earlier_threads_and_open_files_and_then_lets_go(home):
    before = """
        from concurrent.futures import ThreadPoolExecutor
        pool, log = ThreadPoolExecutor(1), open("log", "wb", buffering=0)
        pool.submit(int).result()
        def refused(call, *arguments):
            try:
                call(*arguments)
            except OSError:
                return True
    """
    code = "assert pool.submit(refused, open, 'new', 'w').result() and refused(log.write, b'0')"
    after = """
        assert not pool.submit(refused, open, "later", "w").result() and not refused(log.write, b"real")
        assert all("TracerPid:\\t0" in status.read_text() for status in Path("/proc/self/task").glob("*/status"))
    """
    home.run("block", code, before, after)
    assert {path.name: path.read_text() for path in home.work.iterdir()} == {"log": "real", "later": ""}


def test_what_a_block_started_stays_confined(home):
    code = """
        ended = threading.Event()
        thread = threading.Thread(target=lambda: ended.wait() and open("thread", "w"))
        thread.start()
        child = subprocess.Popen("read line; echo 0 > child", shell=True, stdin=subprocess.PIPE)
    """
    after = """
        with block.confined([]):
            pass
        ended.set(), thread.join(), child.communicate()
        Path("real").touch()
    """
    home.run("block", code, after=after)
    assert os.listdir(home.work) == ["real"]


def test_a_block_is_refused_while_a_file_is_mapped_for_writing(home):
    (home.work / "features").write_text("real")
    child = home.start("block", "mapped[:1] = b'0'", before="mapped = mmap.mmap(os.open('features', os.O_RDWR), 0)")
    assert "features' is mapped for writing" in child.communicate(timeout=120)[1]
    assert (home.work / "features").read_text() == "real"
