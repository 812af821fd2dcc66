"""Finding AMD's debug agent, and reading samples that are written here in its formats."""

import shutil
import sys
from pathlib import Path

import pytest

from rocmlab.engine import installation
from rocmlab.engine.installation import TorchInstallation
from rocmlab.investigation.program import debug_agent
from rocmlab.investigation.program.debug_agent import LIBRARY, DebugAgent, find_agent, shows_memory_fault
from rocmlab.investigation.recording.faulted_kernel import FaultedKernel, read_agent_output
from rocmlab.views.answer.debug_agent import kernel_remark, short_kernel_name

pytestmark = pytest.mark.quick
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the agent exists only there")
KERNEL = "void at::native::(anonymous namespace)::gather<float, 2>(float*, std::array<char*, 2ul>)"
FILE = "file:///home/ana/my%20env/torch/lib/libtorch_hip.so#offset=4096&size=512"


def wave(entry="", function=KERNEL, state="stopped, reason: MEMORY_VIOLATION", code=FILE):
    heading = f"wave_7: pc=0x7f10 {entry and f'(kernel_code_entry={entry}) '}({state})"
    return (
        f"{'-' * 56}\n{heading}\n\nscalar registers:\n    s0: 0000beef\n\nLocal memory content:\n"
        f"    0x0000: 0000beef\n\nDisassembly{function and ' for function '}{function}:\n"
        f"    code object: {code}\n    loaded at: [0x7f00-0x7fff]\n => 0x7f10 <+16>:    s_endpgm\n\n"
        "End of disassembly.\n"
    )


IN_TORCH = FaultedKernel(KERNEL, library="libtorch_hip.so")


@pytest.mark.parametrize(
    ("output", "kernel"),
    [
        (wave(), IN_TORCH),
        (wave(f"0x7f00 <{KERNEL}>"), IN_TORCH),
        (wave(f"0x7f00 <{KERNEL}>, kernargs=0x7a00"), IN_TORCH),
        (wave("not available"), IN_TORCH),
        (wave("0x7f00, kernargs=0x7a00", state="stopped, reason: TRAP|ADDRESS_ERROR"), IN_TORCH),
        (wave().partition("Local memory")[2], IN_TORCH),
        (
            wave("0x7f00 <attn>", "load(int)", code="memory://41#offset=0x10"),
            FaultedKernel("attn", "load(int)"),
        ),
        (wave("0x7f00 <attn>").partition("Disassembly")[0], FaultedKernel("attn")),
        (wave(function="other") + wave() * 2 + wave(function="idle", state="running") * 3, IN_TORCH),
        (wave(state="stopped, reason: ASSERT_TRAP"), FaultedKernel()),
        (wave(function=""), FaultedKernel()),
        ("rocm-debug-agent: error: unable to attach\n", FaultedKernel(agent_error="unable to attach")),
        ("", FaultedKernel()),
    ],
)
def test_the_kernel_whose_waves_faulted_is_named(output, kernel):
    assert read_agent_output(output.splitlines()) == kernel


def test_a_remark_says_what_it_rests_on():
    assert short_kernel_name(KERNEL) == "at::native::gather"
    assert f"{KERNEL}. Its code is in libtorch_hip.so." in kernel_remark(IN_TORCH)
    for kernel in (IN_TORCH, FaultedKernel(), FaultedKernel(agent_error="unable to attach")):
        assert "never been tried on an AMD GPU" in kernel_remark(kernel)


def test_only_a_memory_fault_calls_for_the_agent():
    assert shows_memory_fault("Memory access fault by GPU node-1 (Agent handle: 0x5) on address 0x7f.")
    assert shows_memory_fault("RuntimeError: HIP error: an illegal memory access was encountered")
    assert not shows_memory_fault("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a stand-in for the agent into these ROCm folders, and describes the Python's torch."""
    monkeypatch.setattr(installation, "SYSTEM_ROCM", tmp_path / "system")
    monkeypatch.setattr(debug_agent, "_WSL_GPU", tmp_path / "dxg")
    for name in (*installation.ROCM_FOLDER_VARIABLES, "CONDA_PREFIX", debug_agent.TOOLS):
        monkeypatch.delenv(name, raising=False)

    def make(*roots, **fields):
        for root in roots:
            (tmp_path / root / "lib").mkdir(parents=True)
            (tmp_path / root / "lib" / LIBRARY).touch()
        found = TorchInstallation("python", **{"hip": "7.2", "os": "linux", **fields})
        monkeypatch.setattr(debug_agent, "read_installation", lambda python, side: found)

    return make


def test_the_agent_beside_torch_comes_before_the_systems(install, tmp_path):
    install("system", "_rocm_sdk_core", sdks=[str(tmp_path / "_rocm_sdk_core")])
    assert find_agent("python", None, {}).library == tmp_path / "_rocm_sdk_core/lib" / LIBRARY
    install()
    assert find_agent("python", None, {}).library == tmp_path / "system/lib" / LIBRARY


def test_no_agent_is_used_where_it_cannot_work_or_the_user_has_a_tool(install, tmp_path):
    install()
    assert find_agent("python", None, {}) is None
    install("system")
    assert find_agent("python", None, {"HSA_TOOLS_LIB": "libmine.so"}) is None
    for other in ({"os": "windows"}, {"hip": "", "cuda": "12.8"}):
        install(**other)
        assert find_agent("python", None, {}) is None
    install()
    (tmp_path / "dxg").touch()
    assert find_agent("python", None, {}) is None


@on_linux
def test_paths_with_spaces_reach_the_agent_whole(tmp_path):
    (parent := tmp_path / "my state").mkdir()
    with debug_agent.output_folder(parent) as folder:
        variables = DebugAgent(Path("/my rocm/lib/agent.so"), TorchInstallation("python")).change(folder).env
        assert variables["ROCM_DEBUG_AGENT_OPTIONS"].split()[1:] == [f"--output={folder}/waves-%p"]
    assert variables["HSA_TOOLS_LIB"] == '"/my rocm/lib/agent.so"' and not folder.exists()


@on_linux
@pytest.mark.skipif(not shutil.which("c++filt"), reason="it needs a demangler")
def test_the_rank_that_faulted_is_read_and_its_kernel_demangled(tmp_path):
    (tmp_path / "waves-1").write_text("rocm-debug-agent: warning: could not open code_object_3\n")
    (tmp_path / "waves-2").write_bytes(b"\xff\n" + wave(function="_ZN2at4fillIfEEvPT_").encode())
    tools = TorchInstallation("python", environ={"PATH": str(Path(shutil.which("c++filt")).parent)})
    assert DebugAgent(Path(LIBRARY), tools).kernel_in(tmp_path).name == "void at::fill<float>(float*)"
