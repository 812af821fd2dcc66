"""Applications as data, against stand-ins that have only the files by which each is known."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import rocmlab
from rocmlab.investigation.program.application import application_of, applications_of
from rocmlab.investigation.program.application_switches import offered_switches
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.search.application_candidates import application_changes
from rocmlab.investigation.search.program_candidates import program_candidates
from rocmlab.knowledge.applications import applications
from rocmlab.knowledge.switch_entries import KERNEL_FAULTS
from rocmlab.knowledge.switches import switch_value, switches_of
from rocmlab.model.call import Site
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from tests.diagnosis.symptom_logs import FAULT, raised

pytestmark = pytest.mark.quick
CPU = Machine(kind="cpu", torch="2.9.1", os="Linux")
RADEON = Machine(kind="rocm", arch="gfx1100", torch="2.9.1+rocm7.2", hip="7.2", os="Linux", gpus=1)
NEWER = ("--disable-pinned-memory", "--disable-async-offload", "--disable-dynamic-vram")
VAE = Site("C:\\ComfyUI\\comfy\\ops.py:9", "", "decoder.up.0.conv1", "Conv2d", "Decoder")
UNET = Site("/a/comfy/ops.py:9", "", "diffusion_model.input_blocks.1", "Conv2d", "UNetModel")
TEXT = Site("/a/comfy/ops.py:9", "", "transformer.text_model.encoder.layers.0", "Linear", "SDClipModel")
QUAD = UNET._replace(line="/a/comfy/ldm/modules/sub_quadratic_attention.py:9", kind="CrossAttention")


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def declarations(application, without=()):
    """Return a source that declares an application's flags, and names its variables."""
    values = [value for switch in switches_of(application).values() for value in switch.values.values()]
    flags = dict.fromkeys(flag for value in values for flag in value.flags if flag not in without)
    lines = [f'parser.add_argument("{flag}", action="store_true")' for flag in flags]
    lines += [f"# {name}" for value in values for name in value.env if name not in without]
    return "\n".join(("import argparse", "parser = argparse.ArgumentParser()", *lines, ""))


@pytest.fixture
def comfyui(tmp_path):
    def program(*args, without=(*NEWER, "COMFYUI_ENABLE_MIOPEN"), main="", **more):
        files = {"main.py": main, "comfy/cli_args.py": declarations("comfyui", without)}
        return Program(str(make(tmp_path / "ComfyUI", files) / "main.py"), args=args, **more)

    return program


@pytest.fixture
def vllm(tmp_path):
    """`vllm serve`, under a Python of whose environment only the files exist."""

    def program(*args, without=()):
        files = {"__init__.py": "", "engine/arg_utils.py": declarations("vllm", without)}
        make(tmp_path / "env/lib/python3.12/site-packages/vllm", files)
        return Program(command="vllm", args=["serve", "m", *args], python=str(tmp_path / "env/bin/python"))

    return program


def names(program):
    return [used.name for used in applications_of(program)]


def labels(changes):
    return [change.label.partition(".")[2] for change in changes]


def candidates(program, verdict, log="", machine=RADEON, purpose="failure", **switches):
    result = Result(Case("script", {}, {}, switches), verdict, log=log)
    return [change.label for change in program_candidates(result, machine, None, purpose, program)]


@pytest.mark.parametrize("name", applications())
def test_the_data_names_only_what_exists(name):
    application = applications()[name]
    symptoms = {file.stem for file in (DATA / "symptoms").glob("*.toml")}
    assert bool(application.folder) != bool(application.package) and set(KERNEL_FAULTS) <= symptoms
    assert all(re.compile(pattern).groups == 1 for pattern in application.log_errors)
    for switch in application.switches.values():
        for value in switch.values.values():
            assert all(word in value.change for word in (*value.arguments, *value.env))
            re.compile(f"{value.unless}|{value.needs}")
            for bearing in value.bears_on:
                re.compile(bearing.inside)
                assert set(bearing.symptoms) <= symptoms and set(bearing.parts) <= application.parts.keys()


def test_the_manual_has_every_application_and_switch():
    manual = (DATA.parent / "docs/reference/applications.md").read_text(encoding="utf-8")
    for name, application in applications().items():
        (row,) = re.findall(rf"(?m)^\|.*\| `{name}` \|.*", manual)
        assert application.read in row and (application.ran or "| No |") in row
        assert [switch for switch in switches_of(name) if f"`{switch}`" not in manual] == []


@pytest.mark.parametrize("name", [name for name, entry in applications().items() if entry.folder])
def test_an_application_is_known_by_its_folder_and_its_script(tmp_path, name):
    folder = applications()[name].folder
    make(tmp_path, dict.fromkeys((*folder.files, "tool.py"), ""))
    if name == "forge":
        make(tmp_path, dict.fromkeys(applications()["a1111"].folder.files, ""))
    assert application_of(Program(str(tmp_path / folder.scripts[0]))) is applications()[name]
    assert application_of(Program(str(tmp_path / "tool.py"))) is None


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (Program(command="vllm", args=["serve", "m", "--tool-parser-plugin", "mine.py"]), "vLLM"),
        (Program("/env/bin/vllm", args=["serve"]), "vLLM"),
        (Program(module="vllm.entrypoints.openai.api_server"), "vLLM"),
        (Program(module="sglang.launch_server"), "SGLang"),
        (Program(command="sglang", args=["serve"]), "SGLang"),
        (Program(command="vllm", args=["chat"]), None),
        (Program("main.py"), None),
        (Program(), None),
    ],
)
def test_a_package_is_known_by_its_command(program, expected):
    assert getattr(application_of(program), "title", None) == expected


def test_a_script_is_known_by_what_it_and_its_own_modules_import(tmp_path):
    files = {
        "app.py": "import os, ui.page as page\n",
        "ui/page.py": "import gradio as gr\nfrom . import (\n    model,\n)\n",
        "ui/model.py": "import app\ndef load():\n    from transformers.models import bert\n",
        "batch.py": "from vllm import LLM\n# import gradio\n",
    }
    folder = make(tmp_path, files)
    assert names(Program(str(folder / "app.py"))) == ["gradio", "transformers"]
    assert names(Program(module="app", cwd=str(folder))) == ["gradio", "transformers"]
    assert application_of(Program(str(folder / "app.py"))).title == "Gradio"
    torchrun = Program(command="torchrun", args=["--nproc-per-node", "2", "batch.py"], cwd=str(folder))
    assert names(torchrun) == ["vllm"] and application_of(torchrun) is None  # it is no server of vLLM's
    assert names(Program(command="accelerate", args=["launch", "other.py"])) == ["transformers"]
    make(folder, {"batch.py": "import sglang"})
    assert names(torchrun) == ["sglang"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "gbk"])
def test_a_script_is_read_as_people_save_it(tmp_path, encoding):
    (tmp_path / "app.py").write_bytes("import gradio\r\n# caf\u00e9\r\n".encode(encoding))
    assert names(Program(str(tmp_path / "app.py"))) == ["gradio"]


@pytest.mark.parametrize(
    ("how", "op", "site", "dtype", "on_cpu", "on_gpu"),
    [
        ("overflow", "conv", VAE, "float16", "vae=fp32 vae=bf16", "vae=fp32 vae=bf16 vae_device=cpu"),
        ("overflow", "conv", VAE, "float32", "", "vae_device=cpu"),
        ("overflow", "conv", UNET, "float16", "unet=fp32", "unet=bf16 unet=fp32"),
        ("overflow", "matmul", TEXT, "float32", "text_encoder=fp32", "text_encoder=fp32"),
        (
            "overflow",
            "matmul",
            QUAD,
            "float16",
            "upcast_attention=on unet=fp32",
            "upcast_attention=on unet=bf16 unet=fp32",
        ),
        (
            "wrong",
            "attention",
            UNET,
            "float32",
            "attention=quad attention=split",
            "attention=quad attention=split",
        ),
        (
            "wrong",
            "matmul",
            QUAD,
            "float32",
            "attention=split attention=pytorch",
            "attention=split attention=pytorch",
        ),
        ("error", "conv", UNET, "float32", "", ""),
        ("memory", "conv", UNET, "float16", "", "smart_memory=off vram=low vram=none"),
        ("misuse", "conv", VAE, "float16", "", ""),
    ],
)
def test_a_faulty_call_gets_only_the_flags_that_bear_on_it(comfyui, how, op, site, dtype, on_cpu, on_gpu):
    def tried(machine, *args):
        return labels(application_changes(comfyui(*args), machine, how, op, site, dtype, ""))

    assert tried(CPU, "--cpu") == tried(RADEON, "--cpu") == on_cpu.split()
    assert tried(RADEON) == on_gpu.split()


def test_a_flag_replaces_its_rival_and_is_not_tried_where_it_is_in_force(comfyui):
    first = application_changes(comfyui("--fp16-vae"), CPU, "overflow", "conv", VAE, "float16", "")[0]
    assert first.words == "Start ComfyUI with --fp32-vae in place of --fp16-vae"
    assert first.added_arguments == ("--fp32-vae",) and "--fp16-vae" in first.removed_flags
    assert labels(application_changes(comfyui("--fp32-vae"), CPU, "overflow", "conv", VAE, "", "")) == [
        "vae=bf16"
    ]
    log = "Using sub quadratic optimization for attention"
    assert labels(application_changes(comfyui(), CPU, "wrong", "attention", UNET, "float32", log)) == [
        "attention=split"
    ]


def test_miopen_is_turned_on_only_where_comfyui_can_have_turned_it_off(comfyui):
    def tried(program, machine=RADEON, log=""):
        return labels(application_changes(program, machine, "error", "conv", UNET, "float32", log))

    assert tried(comfyui()) == []
    newer = comfyui(without=())
    assert tried(newer) == ["miopen=on"]
    assert tried(newer, replace(RADEON, arch="gfx1030")) == []
    assert tried(newer, log="RuntimeError: miopenStatusBadParm") == []
    assert tried(replace(newer, env={"COMFYUI_ENABLE_MIOPEN": "1"})) == []
    assert "vendor=on" in candidates(newer, "crash", "AMD arch: gfx1100")
    assert "vendor=on" not in candidates(newer, "crash")


def test_the_search_begins_with_the_applications_own_settings(comfyui):
    log = f"got prompt\n{FAULT}"
    assert candidates(comfyui(), "crash", log)[0] == "comfyui.smart_memory=off"
    assert candidates(comfyui(without=()), "crash", log)[0] == "comfyui.pinned_memory=off"
    black = candidates(comfyui("--cpu"), "wrong", "VAE load device: cpu", CPU)
    assert black[0] == "comfyui.vae=fp32" and "comfyui.unet=fp32" in black
    assert not any("comfyui" in label for label in candidates(Program("train.py"), "crash", log))
    assert not any(
        "comfyui" in label for label in candidates(comfyui(), "error", raised("a.py", "KeyError: 1"))
    )
    assert candidates(comfyui(), "pass", purpose="speed")[0] == "comfyui.attention=quad"


def test_a_traceback_narrows_them_to_its_part(comfyui):
    log = raised("comfy/ldm/models/autoencoder.py", "torch.OutOfMemoryError: HIP out of memory.")
    tried = candidates(comfyui(), "error", log)
    assert "comfyui.vae_device=cpu" in tried and "comfyui.vram=none" not in tried


def test_an_error_of_no_known_kind_gets_only_the_settings_for_the_code_that_raised_it(comfyui):
    tried = candidates(
        comfyui("--use-sage-attention"), "error", raised("sageattention/core.py", "KeyError: 1")
    )
    assert [label for label in tried if "comfyui" in label] == tried[:2]
    assert tried[:2] == ["comfyui.attention=quad", "comfyui.attention=pytorch"]


def test_a_package_is_checked_in_the_python_that_runs_it(vllm, tmp_path):
    log = raised("aiter/fused_moe.py", FAULT)
    assert candidates(vllm(), "crash", log)[:2] == ["vllm.aiter_moe=off", "vllm.aiter=off"]
    assert "vllm.graphs=off" in candidates(vllm(), "timeout")
    assert "vllm.graphs=off" not in candidates(vllm("--enforce-eager"), "timeout")
    assert "vllm.attention=triton" in candidates(vllm(), "wrong")
    assert "vllm.attention=triton" not in candidates(vllm("--attention-backend=TRITON_ATTN"), "wrong")
    older = vllm(without=["--attention-backend"])
    assert "vllm.attention=triton" not in candidates(older, "wrong")

    site = tmp_path / "env/lib/python3.12/site-packages"
    project = make(tmp_path / "my vllm", {"setup.py": ""})
    (site / "vllm").rename(project / "vllm")
    assert "vllm.graphs=off" not in candidates(older, "timeout")
    make(site, {"vllm-1.dist-info/direct_url.json": json.dumps({"url": project.as_uri()})})
    assert "vllm.graphs=off" in candidates(older, "timeout")


def test_a_flag_that_sglang_names_only_to_refuse_it_is_not_offered(tmp_path):
    fields = "".join(
        f"\n    disable_{phase}_cuda_graph: A[\n        bool]" for phase in ("decode", "prefill")
    )
    files = {
        "sglang/__init__.py": "",
        "sglang/srt/server_args.py": 'REMOVED = {"--disable-cuda-graph": "gone"}',
        "sglang/srt/arg_groups/fields/a.py": f"{fields}\n    disable_cuda_graph: A[bool, Arg(no_cli=True)]",
    }
    program = Program(module="sglang.launch_server", cwd=str(make(tmp_path, files)))
    assert list(offered_switches(program)["sglang.graphs"].values) == ["off"]


def test_a_script_is_given_only_the_flags_that_it_reads(tmp_path):
    def tried(source, *args):
        program = Program(
            str(make(tmp_path, {"train.py": f"import transformers\n{source}"}) / "train.py"), args=args
        )
        return labels(application_changes(program, CPU, "overflow", "attention", Site(), "float16", ""))

    assert tried("") == []
    assert tried('p.add_argument("--attn_implementation")') == ["attention=eager"]
    assert tried("HfArgumentParser()", "--fp16") == ["precision=bf16", "precision=full"]
    assert tried("", "--mixed_precision", "fp16") == ["precision=full"]


def test_the_flags_in_the_web_uis_variable_count_as_given(tmp_path):
    files = {
        **dict.fromkeys(applications()["a1111"].folder.files, ""),
        "modules/cmd_args.py": declarations("a1111"),
    }
    program = Program(
        str(make(tmp_path, files) / "launch.py"), env={"COMMANDLINE_ARGS": "--no-half-vae --xformers"}
    )
    assert labels(application_changes(program, RADEON, "wrong", "attention", VAE, "float16", "")) == [
        "precision=fp32"
    ]


def test_rccl_is_tried_only_with_several_ranks():
    def tries_rccl(*args, log=""):
        return "rccl_p2p=off" in candidates(Program(command="torchrun", args=args), "timeout", log)

    assert tries_rccl("--nproc-per-node", "2") and tries_rccl("-tp", "8") and tries_rccl(log="[rank1]: waits")
    assert not (tries_rccl() or tries_rccl("--nproc_per_node=1") or tries_rccl(log="tensor_parallel_size=1,"))


def test_the_search_keeps_to_what_the_launcher_has_set():
    env = {"HIP_VISIBLE_DEVICES": "2,3", "HSA_ENABLE_SDMA": "0", "PATH": "bin"}
    tried = candidates(Program("train.py", env=env), "crash", machine=replace(RADEON, gpus=4))
    assert [label for label in tried if re.match("gpu|sdma|HSA_ENABLE_SDMA|PATH", label)] == [
        "HSA_ENABLE_SDMA=unset",
        "gpu=2",
        "gpu=3",
    ]


def test_a_switch_is_refused_for_another_program_and_for_a_version_that_lacks_it(comfyui):
    with pytest.raises(LabError, match=r"comfyui\.vae is for ComfyUI, which train\.py neither"):
        expand(Program("train.py"), switches="comfyui.vae=fp32")
    with pytest.raises(LabError, match="needs --disable-pinned-memory, which this version of ComfyUI"):
        expand(comfyui(), switches="comfyui.pinned_memory=off")
    offered = offered_switches(comfyui())
    assert next(iter(offered)) == "comfyui.vae" and "vendor" in offered
    assert not {"comfyui.pinned_memory", "vllm.graphs"} & offered.keys()


def test_a_snippet_says_a_flag_as_a_flag():
    change = Change(switches={"comfyui.vae": "fp32"})
    assert (
        change.snippet()
        == "# On the command line, add --fp32-vae, and take off any of --fp16-vae, --bf16-vae\n"
    )
    assert change.python_lines() == ""
    assert switch_value("comfyui.vae", "fp32").removes.keys() == {"--fp16-vae", "--bf16-vae", "--fp32-vae"}


DRAWS = """
import sys
from comfy.cli_args import parser
given = parser.parse_args()
assert not (given.fp16_vae and given.fp32_vae)
print("fine" if given.fp32_vae else "black picture")
"""


def test_a_sweep_a_run_file_and_the_search_take_an_applications_switch(comfyui, tmp_path):
    script = Path(comfyui(main=DRAWS).path)
    options = {"args": "--fp16-vae", "fail_pattern": "black picture"}
    run = rocmlab.run(script, switches="comfyui.vae=default,fp32", **options)
    run.save(tmp_path / "run.jsonl")
    stored = rocmlab.load(tmp_path / "run.jsonl").results
    assert {r.case.switches["comfyui.vae"]: r.verdict == "pass" for r in stored} == {
        "default": False,
        "fp32": True,
    }

    found = rocmlab.workaround(script, **options)
    (fix,) = found.workarounds
    assert (fix.label, fix.to_dict()["arguments"]) == ("comfyui.vae=fp32", ["--fp32-vae"])
    assert not found.failed
    assert "On its command line, add --fp32-vae" in str(found) and "Paste" not in str(found)
