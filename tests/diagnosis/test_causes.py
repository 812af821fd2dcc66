import pytest

from rocmlab.diagnosis import reader
from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.known_failures import known_failures
from rocmlab.model.machine import Machine
from tests.diagnosis.known_logs import BATCH_NORM, KNOWN, MIOPEN, NOT_ROCM, UNKNOWN, UNPROVEN, WORDINGS, cmake
from tests.diagnosis.log_forms import BYTE_FORMS, PREFIXES, TEXT_FORMS

COMBINED = [
    # A prefix is tried on wrapped lines, which is harder. test_reader.py tries each alone.
    *((name,) for name in TEXT_FORMS if name not in PREFIXES),
    *(("hard-wrapped", prefix) for prefix in (*PREFIXES, "srun", "compose", "nix")),
    ("rank", "hard-wrapped"),
    ("coloured", "hard-wrapped", "actions"),
    ("hard-wrapped", "rank", "actions", "one-line"),
    ("no-underscores", "word-wrapped", "quoted", "fenced", "crlf"),
    ("coloured", "rank", "notebook-error"),
]


def ids(text, known=None):
    return [finding.id for finding in diagnose_log(text, known).findings]


@pytest.mark.quick
def test_every_failure_has_a_log():
    assert set(KNOWN) == set(known_failures())


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.quick
def test_the_cause_comes_first_with_lines_from_the_log(name):
    best = diagnose_log(KNOWN[name]).findings[0]
    assert (best.id, best.confidence != "low") == (name, True)
    assert best.evidence and all(lines in KNOWN[name] for lines in best.evidence)
    assert best.fixes


@pytest.mark.parametrize("name", WORDINGS)
def test_another_wording_gives_the_same_cause(name):
    cause, log = WORDINGS[name]
    assert ids(log)[:1] == [cause]


@pytest.mark.parametrize("name", NOT_ROCM)
@pytest.mark.quick
def test_rocm_is_not_blamed(name):
    assert ids(NOT_ROCM[name]) == []


@pytest.mark.parametrize("name", UNPROVEN)
def test_no_cause_is_offered_that_the_log_does_not_support(name):
    assert ids(UNPROVEN[name]) == []


@pytest.mark.parametrize(("card", "confidence"), [("RX 6600", "high"), ("RX 9070", "medium"), ("", "medium")])
def test_a_missing_kernel_is_certain_only_on_a_card_that_builds_leave_out(card, confidence):
    (finding,) = diagnose_log(f"{card}\n{KNOWN['gfx-not-in-wheel']}").findings
    assert finding.confidence == confidence


@pytest.mark.parametrize("forms", COMBINED, ids="+".join)
def test_a_mangled_log_gives_the_same_cause(forms):
    for name, text in KNOWN.items():
        if name == "space-in-install-path" and {"hard-wrapped", "one-line"} <= set(forms):
            continue  # joining wrapped lines puts spaces in every path
        text = f"Starting the run.\nReading the settings.\n{text}\n"
        for form in forms:
            text = TEXT_FORMS[form](text)
        assert ids(text)[:1] == [name]


@pytest.mark.parametrize("form", BYTE_FORMS)
def test_an_encoding_changes_nothing(form):
    text = "OS: Microsoft Windows 11 专业版\r\n" + KNOWN["miopen-missing-std-headers-windows"]
    assert diagnose_log(BYTE_FORMS[form](text)) == diagnose_log(text)


@pytest.mark.quick
def test_a_cause_outranks_warnings_and_drops_guesses():
    log = "\n".join((KNOWN["miopen-workspace-warning"], UNKNOWN, KNOWN["miopen-batchnorm-inline-asm"]))
    assert ids(log) == ["miopen-batchnorm-inline-asm", "miopen-workspace-warning"]


def test_a_warning_does_not_explain_another_error():
    diagnosis = diagnose_log(KNOWN["miopen-tn-model-noise"] + "\n" + NOT_ROCM["shapes"])
    assert [finding.severity for finding in diagnosis.findings] == ["warning"]
    assert diagnosis.first_error.startswith("RuntimeError: mat1")
    assert diagnosis.headline.startswith("No known")


def test_an_optional_package_is_a_warning():
    log = f"{cmake('hipsparselt', 'Warning')}\n{KNOWN['hipify-not-run']}"
    assert [finding.severity for finding in diagnose_log(log).findings] == ["error", "warning"]


def test_batch_norms_traceback_gives_its_causes_the_doctor_and_a_way_back_to_work():
    diagnosis = diagnose_log(BATCH_NORM + UNKNOWN, Facts("gfx1200", "windows", rocm="7.2.1"))
    assert [finding.id for finding in diagnosis.candidates] == [
        "miopen-missing-std-headers-windows",
        "miopen-batchnorm-inline-asm",
        "miopen-std-redefinition",
    ]
    assert diagnosis.settle.commands[0].startswith("rocmlab doctor")
    assert diagnosis.settle.python == "torch.backends.cudnn.enabled = False"


@pytest.mark.parametrize(
    ("frame", "first"),
    [
        ("", []),
        ("    result = _VF.lstm(input, hx)", ["miopen-missing-rocrand-header"]),
        ("    return F.conv2d(", ["miopen-no-suitable-conv-algorithm"]),
        (f"{MIOPEN}naive_conv.cpp: HIPRTC_ERROR_COMPILATION (6)", []),
        (f"{MIOPEN}warning: HIPRTC error log empty\n{BATCH_NORM}", []),
    ],
)
def test_a_bare_status_has_only_the_candidates_of_its_layer(frame, first):
    assert ids(frame + UNKNOWN)[:1] == first


def test_the_error_is_cited_before_anything_else_and_a_compilers_warning_not_at_all():
    noise = f"{MIOPEN}/tmp/comgr-1/a.hpp:3:9: warning: this attribute is a C++23 extension\n"
    error = "/tmp/comgr-1/b.hpp:9:10: fatal error: 'type_traits' file not found"
    evidence = diagnose_log(f"HIPRTC_ERROR_COMPILATION (6)\n{noise}{error}{UNKNOWN}").findings[0].evidence
    assert evidence[0] == error
    assert "C++23" not in "".join(evidence)


@pytest.mark.parametrize(
    ("log", "first"),
    [
        ('    raise ValueError("Error: no")\nValueError: no\nOSError: later', "ValueError: no"),
        ("cc -Werror=all a.c\na.c:1: warning: error: is a label\na.c:2: error: oops", "a.c:2: error: oops"),
        (
            "CMake Error at a.txt:1 (message):\n  no compiler\nmore",
            "CMake Error at a.txt:1 (message):\n  no compiler",
        ),
        ("step 1\nSegmentation fault (core dumped)", "Segmentation fault (core dumped)"),
        ("mean error 0.1\ndone", None),
    ],
)
@pytest.mark.quick
def test_the_first_real_error_is_shown(log, first):
    assert diagnose_log(log).first_error == first


@pytest.mark.parametrize(("kind", "causes"), [("rocm", ["linalg-needs-magma"]), ("cuda", []), ("cpu", [])])
def test_only_a_rocm_run_is_blamed_on_rocm(kind, causes):
    known = Facts.from_machine(Machine(kind=kind, torch="2.10.0"))
    assert ids("eig on a CUDA tensor requires compiling PyTorch with MAGMA", known) == causes


@pytest.mark.parametrize(("filler", "line_break"), [("x", ""), ("step 1 ok\n", "\n")])
def test_a_cause_is_found_across_any_chunk_boundary(filler, line_break, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK", 1000)
    for before in range(2940, 3001, 6):
        log = (filler * before)[:before] + line_break + KNOWN["gfx-not-in-wheel"] + (filler * 3000)[:3000]
        (finding,) = diagnose_log(log).findings
        assert finding.id == "gfx-not-in-wheel"
        assert len(finding.evidence[0]) < 500
