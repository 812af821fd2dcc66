import json
import re
import sys

import pytest

from rocmlab.diagnosis import reader
from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.symptoms.catalog import symptom_kinds
from rocmlab.model.errors import LabError
from rocmlab.model.resources import DATA
from tests.diagnosis.known_logs import KNOWN
from tests.diagnosis.log_forms import TEXT_FORMS
from tests.diagnosis.symptom_logs import AMD, FAULT, MESSAGES, NODE, NONE, SEVERAL, SHAPES


def symptom(log, **known):
    return diagnose_log(log, Facts(**known)).symptom


def kind(log, **known):
    shown = symptom(log, **known)
    return shown.id if shown else None


@pytest.mark.quick
def test_every_kind_has_messages():
    assert set(MESSAGES) == set(symptom_kinds())


@pytest.mark.parametrize("name", MESSAGES)
@pytest.mark.quick
def test_each_wording_gives_its_kind_and_a_line_of_the_log(name):
    for log in MESSAGES[name]:
        shown = symptom(AMD + log)
        assert shown and shown.id == name, log
        assert shown.evidence in log and shown.usually


@pytest.mark.parametrize("form", ["hard-wrapped", "ray", "coloured", "one-line", "no-underscores", "crlf"])
def test_a_mangled_log_gives_the_same_kind(form):
    logs = {name: TEXT_FORMS[form](f"{AMD}{messages[0]}\n") for name, messages in MESSAGES.items()}
    assert [name for name, log in logs.items() if kind(log) != name] == []


@pytest.mark.parametrize("name", SEVERAL)
def test_of_several_signs_the_one_that_began_it_is_chosen(name):
    assert kind(AMD + SEVERAL[name]) == name


@pytest.mark.parametrize("name", NONE)
@pytest.mark.quick
def test_what_is_harmless_or_the_programs_own_is_no_symptom(name):
    assert symptom(AMD + NONE[name]) is None


@pytest.mark.parametrize(
    "log",
    [
        "GPU 0: NVIDIA GeForce RTX 4090\nSegmentation fault (core dumped)",
        "torch 2.5.1+cu124\nloss: nan",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    ],
)
def test_a_log_of_another_gpu_has_none(log):
    assert symptom(log) is None
    assert symptom(log, platform="amd")


@pytest.mark.parametrize("hint", ["built for ROCm", "on my Strix Halo", "/src/rccl/init.cc:9"])
def test_a_hint_of_amd_lets_a_message_about_cuda_count(hint):
    assert kind(f"{hint}\nRuntimeError: CUDA error: invalid argument") == "failed-launch"


def test_a_symptom_is_no_finding_and_names_the_headline():
    diagnosis = diagnose_log(AMD + FAULT)
    assert diagnosis.findings == ()
    assert diagnosis.headline.startswith(diagnosis.symptom.title)
    as_json = json.loads(json.dumps(diagnosis.to_dict()))["symptom"]
    assert (as_json["id"], as_json["next"]) == ("gpu-memory-fault", "rocmlab investigate <your script>")
    assert diagnose_log(SHAPES).to_dict()["symptom"] is None


def test_a_certain_cause_keeps_its_symptom_out_of_sight():
    diagnosis = diagnose_log(KNOWN["miopen-batchnorm-inline-asm"])
    assert (diagnosis.symptom.id, diagnosis.open_symptom) == ("library-status", None)


def test_a_known_warning_is_no_symptom_and_hides_none():
    assert symptom(KNOWN["miopen-tn-model-noise"]) is None
    diagnosis = diagnose_log(f"{KNOWN['miopen-tn-model-noise']}\nSegmentation fault")
    assert diagnosis.open_symptom.evidence == "Segmentation fault"
    assert diagnosis.headline.startswith(diagnosis.open_symptom.title)


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (
            "[    0.412] ACPI Error: AE_NOT_FOUND\n[  90.1] amdgpu: [gfxhub] page fault\n",
            "[gfxhub] page fault",
        ),
        (f"{NODE}got prompt\nRuntimeError: HIP error: invalid argument", "HIP error: invalid argument"),
        ("Windows fatal exception: access violation", "access violation"),
        ("loading\nОшибка сегментирования", "Ошибка"),
        ("a.hip:1:1: error: no such type\nERROR: Failed building wheel for a", "no such type"),
    ],
)
def test_the_first_error_is_the_one_that_matters(log, first):
    assert first in diagnose_log(log).first_error


def test_a_boot_message_is_no_error():
    assert diagnose_log(NONE["a boot"]).first_error is None


@pytest.mark.parametrize(
    ("log", "known", "words", "command"),
    [
        ("Segmentation fault", {"os": "windows"}, "On Windows", "investigate"),
        ("Segmentation fault", {"os": "linux", "wsl": True}, "Under WSL", "investigate"),
        ("Segmentation fault", {"os": "linux", "gfx": "gfx1010"}, "has no kernels", "doctor"),
        ('Segmentation fault\n  File "a.py", line 1 in is_available', {}, "being started", "doctor"),
        (FAULT, {"gfx": "gfx942"}, "On Instinct", "investigate"),
        (FAULT, {"gfx": "gfx1151"}, "integrated GPU", "doctor"),
        ("HIP error: out of memory", {"gfx": "gfx1103"}, "integrated GPU", "investigate"),
    ],
)
def test_the_notes_and_the_command_fit_the_machine(log, known, words, command):
    shown = symptom(log, **known)
    assert words in shown.usually[0] and shown.command == command
    assert words not in " ".join(symptom(log.splitlines()[0], gfx="gfx1100", os="linux").usually)


@pytest.mark.parametrize(("free", "full"), [("13.00 GiB", False), ("10.00 MiB", True)])
def test_only_a_full_card_is_told_to_use_less(free, full):
    shown = symptom(
        "HIP out of memory. Tried to allocate 26.00 MiB. GPU 0 has a total capacity of 16.00 GiB of which"
        f" {free} is free."
    )
    assert ("smaller batch, image" in " ".join(shown.usually)) == full
    assert ("not full" in shown.numbers) != full


def traceback(path, function="<module>"):
    frames = f'  File "{path}", line 9, in {function}\n    go()\n  File "model.py", line 2, in go\n'
    return f"Traceback (most recent call last):\n{frames}RuntimeError: HIP error: invalid argument"


@pytest.mark.parametrize(
    ("log", "shell", "script"),
    [
        (traceback("/home/a/my work/train.py"), "bash", "'/home/a/my work/train.py'"),
        (traceback(r"C:\My Work\train.py"), "cmd", r'"C:\My Work\train.py"'),
        (traceback(r"C:\work\train.py"), "powershell", r"C:\work\train.py"),
        (traceback(r"D:\ComfyUI\execution.py", "execute"), "cmd", r"D:\ComfyUI\main.py"),
        (f"$ python3 -u fit.py --fast\n{FAULT}", "bash", "fit.py"),
        (
            f'{FAULT}Thread 0x1 (most recent call first):\n  File "b.py", line 1 in f\n'
            '  File "a.py", line 2 in <module>',
            "bash",
            "a.py",
        ),
        (traceback("/env/lib/python3.12/site-packages/tool/cli.py"), "bash", "<your script>"),
        (traceback("worker.py", "run"), "bash", "<your script>"),
        *((traceback(name), "cmd", "<your script>") for name in ("$(id).py", "a&b.py", "%x%.py", "--out.py")),
    ],
)
@pytest.mark.quick
def test_the_script_is_named_where_that_is_safe(log, shell, script):
    assert symptom(log, shell=shell).next == f"rocmlab investigate {script}"


def test_a_notebook_gets_a_call(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    assert symptom(traceback(r"C:\a\t.py")).next == r'rocmlab.investigate("C:\\a\\t.py")'
    assert symptom("ImportError: DLL load failed").next == "rocmlab.doctor()"


def test_a_sign_and_its_line_are_seen_across_any_chunk_boundary(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK", 1000)
    for before in range(940, 1001, 12):
        filler = "x " * (before // 2)
        assert kind(f"{filler}{FAULT}{filler * 20}") == "gpu-memory-fault"
        assert (
            kind(f"{filler}\n    except torch.cuda.OutOfMemoryError:\n{filler * 20}", platform="amd") is None
        )


def test_the_end_of_a_long_log_decides_what_was_outlived():
    long = NODE + "reading a file\n" * 10_000
    assert (kind(long), kind(f"{long}got prompt"), kind(f"{long}Killed")) == (
        "failed-import",
        None,
        "out-of-memory",
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("score = 25", "score = 25\nline = '('"), "regular expression"),
        ((r"(?s)# A launcher's pause.*?\n\n", ""), "needs `any`"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, change, reason):
    text = (DATA / "symptoms" / "silent-exit.toml").read_text(encoding="utf-8")
    (tmp_path / "mine.toml").write_text(re.sub(*change, text), encoding="utf-8")
    with pytest.raises(LabError, match=f"mine.toml: signs.*{reason}"):
        symptom_kinds(tmp_path)
