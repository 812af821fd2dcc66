import json
import subprocess
import sys
from pathlib import Path

import pytest
from markupsafe import Markup

from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.privacy.redact import Redactor
from tests.diagnosis.known_logs import KNOWN


@pytest.fixture
def be(monkeypatch):
    def become(user, host="localhost", home=None):
        monkeypatch.setattr("getpass.getuser", lambda: user)
        monkeypatch.setattr("platform.node", lambda: host)
        monkeypatch.setattr(Path, "home", lambda: Path(home or f"/home/{user}"))

    become("user", home="/srv/people/user")
    return become


def clean(text):
    return Redactor(text)(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/zelda/x.py", line 3', 'File "~/x.py", line 3'),
        ("-I/home/zelda/include PATH=/bin:/home/zelda/bin", "-I~/include PATH=/bin:~/bin"),
        ("/nfs/home/zelda/a /Users/Zelda Quill/b /root/.cache", "~/a ~/b ~/.cache"),
        ("see /home/zelda.", "see ~."),
        ("file:///home/zelda/a", "file://~/a"),
        (r"C:\Users\zelda\AppData", r"~\AppData"),
        (r"'c:\\users\\Zelda Quill\\AppData'", r"'~\\AppData'"),
        (r"C:\\\\Users\\\\zelda\\\\x", r"~\\\\x"),
        ("D:/Users/zelda van quill/x.py", "~/x.py"),
        (r"PS C:\Users\Zelda O'Quill> dir", "PS ~> dir"),
        (r"C:\Users\ZELDAQ~1\x and C:\Users\张伟\y", r"~\x and ~\y"),
        (r"C:\Users\zelda is not writable", "~ is not writable"),
        ("/mnt/c/Users/Zelda Quill/x /c/Users/zelda/y", "~/x ~/y"),
        (r"\\wsl$\Ubuntu\home\zelda\x \\wsl.localhost\Ubuntu\home\zelda\y", r"~\x ~\y"),
        (r"\\filer7\users\zelda\x \\filer7\data\y", r"~\x \\HOST\data\y"),
        ("zelda@rig-7:~$ ls /scratch/zelda; ping RIG-7", "USER@HOST:~$ ls /scratch/USER; ping HOST"),
        ("[root@rig7 work]# ls /tmp/torchinductor_root", "[USER@HOST work]# ls /tmp/torchinductor_USER"),
        ("Linux rig7 6.8.0-49-generic #49 SMP", "Linux HOST 6.8.0-49-generic #49 SMP"),
        ("rig7:12:34 [0] NCCL INFO", "HOST:12:34 [0] NCCL INFO"),
        ("Dec 25 09:00:01 rig7 kernel: amdgpu", "Dec 25 09:00:01 HOST kernel: amdgpu"),
        ("tcp://10.1.2.3:29500 http://127.0.0.1:8888", "tcp://HOST:29500 http://127.0.0.1:8888"),
        ("Uuid:       GPU-4f2a9c0d11223344", "Uuid:       REDACTED"),
        ("uuid=66343261-3963-3064-3131-323233333434, L2", "uuid=REDACTED, L2"),
        ("Serial Number: PCB0123-45\nUnique ID: 0x4f2a9c0d", "Serial Number: REDACTED\nUnique ID: REDACTED"),
        *((f"a {p}{'Ab1' * 8} b", "a REDACTED b") for p in ("hf_", "ghp_", "github_pat_", "sk-", "sk-proj-")),
        ("AKIA" + "A1" * 8, "REDACTED"),
        ("Authorization: Bearer abc.DEF-123", "Authorization: Bearer REDACTED"),
        ("https://zelda:p@ss@example.org/x", "https://REDACTED@example.org/x"),
        ("MY_TOKEN=abc AWS_SECRET_ACCESS_KEY=a/b+c", "MY_TOKEN=REDACTED AWS_SECRET_ACCESS_KEY=REDACTED"),
        ('os.environ["DB_PASSWORD"] = "two words"', 'os.environ["DB_PASSWORD"] = "REDACTED"'),
        ("{'WANDB_API_KEY': 'abc'}", "{'WANDB_API_KEY': 'REDACTED'}"),
        ("MY_TOKEN: abc", "MY_TOKEN: REDACTED"),
        ("http://localhost:8888/lab?token=0a1b&x=1", "http://localhost:8888/lab?token=REDACTED&x=1"),
        ("train.py --hub-token abc --epochs 3", "train.py --hub-token REDACTED --epochs 3"),
        ("mail zelda@example.org.", "mail REDACTED."),
        ("BLOB_STORE_KEY=cXVpbGw5OQ== VENDOR_KEY: 0a1b2c", "BLOB_STORE_KEY=REDACTED VENDOR_KEY: REDACTED"),
        ("{'vendor_key': '0a1b2c3d4e5f6a7b'}", "{'vendor_key': 'REDACTED'}"),
        ("train.py --wandb-key 0a1b2c3d4e5f6a7b", "train.py --wandb-key REDACTED"),
        ("Name=a;AccountKey=cXVpbGw5OXF1aWxs+/==;x", "Name=a;AccountKey=REDACTED;x"),
        (
            "DB_PWD=abc APP_CREDENTIALS=abc MY_KEY_2=9Ab1x",
            "DB_PWD=REDACTED APP_CREDENTIALS=REDACTED MY_KEY_2=REDACTED",
        ),
        ("peer [10.9.8.7]:4000, then 10.9.8.7 again", "peer [HOST]:4000, then HOST again"),
        ("[::ffff:10.9.8.7]:4000 [fe80::1a:2b%eth0]:4000 [::1]:80", "[HOST]:4000 [HOST]:4000 [::1]:80"),
        ("('10.9.8.7', 4000) (10.9.8.6, 4000) eth0:10.9.8.5<0>", "('HOST', 4000) (HOST, 4000) eth0:HOST<0>"),
        ("(pid=7, ip=10.9.8.7) via 192.168.1.20.", "(pid=7, ip=HOST) via HOST."),
        ("failed to connect to [rig7.lab]:29500", "failed to connect to [HOST]:29500"),
        (
            "--master_addr rig7 --rdzv-endpoint=rig8:1 tcp://rig9:1",
            "--master_addr HOST --rdzv-endpoint=HOST:1 tcp://HOST:1",
        ),
        ("/users/zelda/a.py /scratch/quill/b.py, by zelda", "/users/USER/a.py /scratch/USER/b.py, by USER"),
        (
            "/gpfs/scratch/users/zq1/a /scratch/project_12/zq2",
            "/gpfs/scratch/users/USER/a /scratch/project_12/USER",
        ),
        (r"/home/CAMPUS/zelda/a /home/CAMPUS\quill/b, by zelda", "~/a ~/b, by USER"),
        ("/home/ad.example.edu/zelda/a /home/zelda@example.edu/b", "~/a ~/b"),
        ("/home/users/zq1/a /homes/z/zq2/b /home1/01234/zq3/c", "~/a ~/b ~/c"),
        ("/home/zelda.quill/a/b /home/zelda/users/models/c", "~/a/b ~/users/models/c"),
        ("<build>/home/zelda/a ${ROOT}/home/zelda/b", "<build>/home/USER/a ${ROOT}/home/USER/b"),
        ("srun: error: rig7.lab.org: task 3: Killed; rig7", "srun: error: HOST: task 3: Killed; HOST"),
        ("srun: error: rig[01-04,09],big2: tasks 0-3: Killed", "srun: error: HOST: tasks 0-3: Killed"),
        (
            "slurmstepd-rig7: error: *** JOB 5 ON rig8 CANCELLED",
            "slurmstepd-HOST: error: *** JOB 5 ON HOST CANCELLED",
        ),
        (
            "SLURM_JOB_NODELIST=rig[1-2],big2 SLURM_SUBMIT_HOST=door1",
            "SLURM_JOB_NODELIST=HOST SLURM_SUBMIT_HOST=HOST",
        ),
        ("UserId=zelda(1001) NodeList=rig7 BatchHost=rig8", "UserId=USER(1001) NodeList=HOST BatchHost=HOST"),
        ("salloc: Nodes rig7 are ready for job", "salloc: Nodes HOST are ready for job"),
        ("[rig7:4321] *** Process received signal ***", "[HOST:4321] *** Process received signal ***"),
        ("rank 0 with PID 0 on node rig7 exited", "rank 0 with PID 0 on node HOST exited"),
        ("[sudo] password for zelda: ", "[sudo] password for USER: "),
        ("Hostname: wombat\nwombat is up", "Hostname: HOST\nHOST is up"),
        (r"'C:\\Users\\Ren\xe9e\\a.py', by Renée", r"'~\\a.py', by USER"),
        (r"C:\Users\Ren\xc3\xa9e Quill\a C:\\Users\\Ren\u00e9e\\b", r"~\a ~\\b"),
        (r"C:\\Users\\\u5f20\u4f1f\\a, by 张伟", r"~\\a, by USER"),
        (r"/home/ren\303\251e/a file:///C:/Users/Ren%C3%A9e%20Quill/b", "~/a file:///~/b"),
        (r"C:\Users\zelda\x64\a C:\Users\zelda\x86\b", r"~\x64\a ~\x86\b"),
        ("root@rig7:/home/zelda# ls", "USER@HOST:~# ls"),
    ],
)
@pytest.mark.quick
def test_removes(be, text, expected):
    assert clean(text) == expected
    assert clean(expected) == expected


ORDINARY = """\
The root cause: a user ran the test with torch 2.9.1+rocm7.2.1 on gfx1200, HIP 6.2.41133.0.
/opt/rocm/lib/libMIOpen.so.1 /usr/lib/python3/torch/nn/functional.py https://example.org/home/page
MIOPEN_USER_DB_PATH=/tmp/db AMD_SERIALIZE_KERNEL=3 TOKENIZERS_PARALLELISM=false max_tokens=512
error: unexpected token: identifier; eos_token="</s>"; HF_TOKEN = os.environ["X"]; a@b; Uuid: CPU-XX
git@github.com:ROCm/pytorch.git memcpy@GLIBC_2.14 task-specific-configuration hf_hub_download
"""


@pytest.mark.parametrize("name", ["root", "user", "test", "torch", "rocm", "gfx1200", "a"])
def test_an_ordinary_name_goes_only_where_it_is_a_name(be, name):
    be(name, host=name)
    assert clean(f"{ORDINARY}/home/{name}/x") == f"{ORDINARY}~/x"


@pytest.mark.parametrize(
    "text",
    [
        "sh: line 1: hostname: command not found\nThe command failed.",
        "hostname: Name or service not known\nhostname: unrecognized option",
        "run.sh: USER: unbound variable\nrun.sh: HF_TOKEN: unbound variable\nsh: passwd: command not found",
        "connect(hostname=socket.gethostname(), port=1)\ndef connect(hostname: str):",
        "<scratch>/root/opt/rocm ${STAGE}/root/lib $(pwd)/root/lib",
        "SORT_KEY=loss cache_key='layers.0.attention.weight' KeyError: 'a' monkey=0a1b2c3d4e5f6a7b PWD=/srv",
        "nvidia-curand-cu12==10.3.2.106 driver 32.0.101.6078 [10.3.2.106] [rank0]:12 [main.py:1234] x[a]:5",
        "GET /api/users/list /users/42 /opt/app/users/models.py /scratch/tmp/a /scratch/train.py",
        "the --master-addr can be left out\n_TOTAL_KEY = 'Total' FORMAT_KEY=SAVED_FORMAT",
        "srun: error: Unable to allocate resources\nNodeList=(null)\nfailed on node creation",
    ],
)
@pytest.mark.quick
def test_leaves_alone(be, text):
    assert clean(text) == text


@pytest.mark.parametrize(
    ("host", "use"),
    [
        ("rocm-dev", "apt install -y cmake rocm-dev"),
        ("pytorch-rocm", "pytorch-rocm is built"),
        ("rocm-6.4", "/opt/rocm-6.4/lib"),
        ("diffusers", "lib/site-packages/diffusers/a.py: diffusers failed"),
        ("libfoo-dev", "sudo apt-get install --yes git libfoo-dev"),
    ],
)
def test_a_host_that_is_named_after_software_goes_only_where_it_is_a_host(be, host, use):
    assert clean(f"root@{host}:~# {use}") == f"USER@HOST:~# {use}"


def test_a_numbered_host_of_plain_words_goes_everywhere(be):
    assert clean("root@gpu-node-17:~# ping gpu-node-17") == "USER@HOST:~# ping HOST"


def test_a_scratch_folders_name_is_not_sought_in_other_text(be):
    assert clean("/scratch/wombats/a: 3 wombats") == "/scratch/USER/a: 3 wombats"


def test_this_machines_user_goes_in_each_spelling(be):
    be("Renée")
    assert Redactor()(r"Renée Ren\xe9e Ren\\u00e9e Ren\xc3\xa9e Ren%C3%A9e") == "USER USER USER USER USER"


@pytest.mark.parametrize("home", ["/home/zelda/a.py", r"C:\Users\zelda\a.py"])
def test_a_redacted_log_keeps_its_diagnosis(be, home):
    for log in KNOWN.values():
        log = f'File "{home}"\n{log}'
        before, after = diagnose_log(log), diagnose_log(clean(log))
        assert [f.id for f in after.findings] == [f.id for f in before.findings], log
    assert diagnose_log(clean(home)).facts == diagnose_log(home).facts


def test_a_compilers_underline_is_no_home():
    assert diagnose_log(r"'a.cpp:1: error\n  ^~~~\\nint x ~~/2'").facts.os is None


def test_knows_this_machine_without_samples(be):
    be("zelda", host="rig7.example.org", home="/srv/people/zq")
    text = r"zelda_env on rig7 in /srv/people/zq/x, not zeldas; 'a\nzelda'"
    assert Redactor()(text) == r"USER_env on HOST in ~/x, not zeldas; 'a\nUSER'"


def test_a_name_that_runs_into_an_escape(be):
    be("tomasz")
    text = "D:\\tomasz\\x \\ttomasz \x1b[01;32mtomasz %2Ftomasz"
    assert clean(text) == text.replace("tomasz", "USER")


@pytest.mark.parametrize("name", ["max", "sys", "environ", "upper", "zelda"])
def test_a_script_still_runs(be, name):
    be(name)
    source = (
        "import os, sys\n"
        f"os.environ['CACHE'] = {'C:' + chr(92) + 'Users' + chr(92) + name!r}\n"
        "os.environ['MY_TOKEN'] = 'abc'\n"
        "sys.exit(max(7, len(os.environ['CACHE'].upper())))\n"
    )
    assert subprocess.run([sys.executable, "-S", "-c", clean(source)]).returncode == 7


@pytest.mark.quick
def test_html_keeps_its_structure(be):
    be("span")
    log = '<b>&amp; C:\\Users\\Zelda O\'Quill\\x MY_TOKEN="a<b"'
    page = Markup('<style>span {{}}</style><span class="span" title="{0}">{0}</span><i>&nbsp;&#36;</i>')
    expected = page.format('<b>&amp; ~\\x MY_TOKEN="REDACTED"')
    assert Redactor(log).html(page.format(log)) == expected


def test_html_removes_a_secret_that_highlighting_split_from_its_name(be):
    redact = Redactor('password = "hunter2hunter2"')
    assert "hunter2" not in redact.html("<b>password</b> = <i>&quot;hunter2hunter2</i>")


@pytest.mark.quick
def test_plot_data(be):
    be("scatter")
    plot = {"data": [{"type": "scatter", "x": (1, None), "hovertext": ["/home/zelda/x<br>&#36;"]}]}
    before = json.dumps(plot)
    expected = {"data": [{"type": "scatter", "x": [1, None], "hovertext": ["~/x<br>&#36;"]}]}
    assert Redactor().data(plot) == expected
    assert json.dumps(plot) == before


@pytest.mark.parametrize(
    "unit",
    [
        *("a", "\\", "/a", "a@", "eyJ-", "<a '", "://a:", "TOKEN=", "C:/Users/a "),
        *("a_key=", "A_KEY_", "[a:", r"\xe9", "/scratch", "NodeList=a,", "pip install "),
    ],
)
def test_long_repeats_end(be, unit):
    """A quadratic pattern would run into the suite's timeout here."""
    text = unit * (100_000 // len(unit)) + "\n/home/zelda/x"
    assert Redactor()(text).endswith("\n~/x")
