"""Messages of each kind, and logs that have none. All were written for these tests."""

AMD = "Device: Radeon RX 7900 XTX\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n'
SHAPES = f"{TRACEBACK}RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)\n"
FAULT = "Memory access fault by GPU node-3 (Agent handle: 0x1f) on address 0x7e00. Reason: Unknown.\n"
TORCHRUN = (
    "E0102 03:04:05.000000 77 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1)\n"
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
)
NODE = "ModuleNotFoundError: No module named 'insightface'\nCannot import the faces node\nStarting server\n"


def raised(path, error, function="run"):
    return f'{TRACEBACK}  File "/env/site-packages/{path}", line 7, in {function}\n    go()\n{error}'


MESSAGES = {
    "gpu-memory-fault": (
        FAULT,
        "Memory critical error by agent node-0 (Agent handle: 0x2) on address 0x7f. Reason: Memory in use.",
        "Queue 0x7 aborting with error : HSA_STATUS_ERROR_MEMORY_FAULT: code: 0x2b",
        "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "amdgpu 0000:0a:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:40 vmid:3 pasid:9)",
        "amdgpu 0000:01:00.0: GPU fault detected: 146 0x0000480c",
        "amdgpu: sq_intr: error, detail 0x00000000, type 2, sh 0, priv 0",
    ),
    "gpu-hang": (
        "HW Exception by GPU node-2 (Agent handle: 0x9) reason :GPU Hang",
        "amdgpu 0000:03:00.0: amdgpu: ring sdma0 timeout, signaled seq=5, emitted seq=7",
        "amdgpu 0000:c4:00.0: amdgpu: MES(0) failed to respond to msg=ADD_QUEUE",
        "amdgpu: qcm fence wait loop timeout expired",
        "RuntimeError: HIP error: the launch timed out and was terminated",
        "AMD software detected that a driver timeout has occurred on your system",
    ),
    "native-crash": (
        "./run.sh: line 4:  812 Segmentation fault      python main.py",
        "Windows fatal exception: access violation",
        "Exception Code: 0xC0000005",
        "Python process exited with code 3221226505 and signal null",
        "Process finished with exit code -1073741819",
        "failed (exitcode: -11) local_rank: 0",
        "comfyui-1 exited with code 139",
        "fish: Job 1, 'python a.py' terminated by signal SIGBUS (Misaligned address error)",
        "free(): invalid pointer",
        "python: rocvirtual.cpp:90: bool amd::Queue::submit(): Assertion `queue != nullptr' failed.",
        "loading\nAborted",
        "zsh: IOT instruction (core dumped)  python a.py",
        "0x00007FF8A1B2C3D4, D:\\env\\torch_hip.dll(0x00007FF8A1000000) + 0xB2C3D4 byte(s)",
        "thread 'main' panicked at src/lib.rs:3:5:",
        "Speicherzugriffsfehler",
        "Violación de segmento",
        "Ошибка сегментирования",
        "段错误 (核心已转储)",
    ),
    "nan-output": (
        "modules.devices.NansException: A tensor with NaNs was produced in Unet.",
        "nodes.py:16: RuntimeWarning: invalid value encountered in cast\nPrompt executed in 9 seconds",
        "{'loss': 2.1}\n{'loss': nan, 'epoch': 0.2}",
        "steps: 4%| | 40/900 [01:00<20:00, avr_loss=nan]",
        "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
        "RuntimeError: Function 'MulBackward0' returned nan values in its 0th output.",
        "tensor([[nan, nan]], device='cuda:0')",
        "Warning: NaN detected in the latents",
        "It only gives black images.",
    ),
    "wrong-result": (
        "AssertionError: Tensor-likes are not close!",
        "Mismatched elements: 9 / 64 (14.1%)",
        ">>> print('allclose', same)\nallclose: False",
    ),
    "out-of-memory": (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "RuntimeError: HIP error: out of memory",
        "!!! Exception during processing !!! Allocation on device",
        "ValueError: No available memory for the cache blocks.",
        "OSError: The paging file is too small for this operation to complete. (os error 1455)",
        "Out of memory: Killed process 812 (python) total-vm:9kB",
        "terminate called after throwing an instance of 'std::bad_alloc'\nAborted (core dumped)",
        "Requested to load Flux\nKilled",
        "./webui.sh: line 3:  99 Killed                  python launch.py",
        "subprocess.CalledProcessError: Command 'python' died with <Signals.SIGKILL: 9>.",
    ),
    "failed-launch": (
        "RuntimeError: HIP error: invalid device function",
        "torch.AcceleratorError: HIP error: unspecified launch failure",
        "RuntimeError: CUDA error: invalid configuration argument",
        "RuntimeError: CUDA error: operation not supported",
        "RuntimeError: HIP error: a status that is yet to be invented",
        "Queue 0x7 aborting with error : HSA_STATUS_ERROR_EXCEPTION: code: 0x1016\nAborted (core dumped)",
        "ROCm error: invalid resource handle",
        "RuntimeError: hipModuleLoad gave 500",
        "hip_global.cpp:109 : 17 us: Cannot find Symbol with name: _Z4fillPf\nAborted (core dumped)",
    ),
    "library-status": (
        "RuntimeError: miopenStatusBadParm",
        "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasSgemm(handle)`",
        "torch._C._LinAlgError: hipsolver error: HIPSOLVER_STATUS_INTERNAL_ERROR",
        "RuntimeError: cuFFT error: HIPFFT_PARSE_ERROR",
        "RuntimeError: CUDA error: HIPSPARSE_STATUS_NOT_SUPPORTED",
        "rocblas_status_internal_error",
        "RuntimeError: the hipBLASLt heuristic failed for this product",
        "RuntimeError: GET was unable to find an engine to execute this computation",
    ),
    "compile-failure": (
        "triton.compiler.errors.CompilationError: at 12:4:",
        raised("triton/backends/amd/driver.py", "KeyError: 'arch'"),
        "RuntimeError: Triton Error [HIP]:  Code: 209, Messsage: no kernel image is available",
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:",
        "LLVM ERROR: Cannot select: intrinsic %llvm.amdgcn.mfma\nAborted (core dumped)",
        "CalledProcessError: Command '['gcc', 'hip_utils.c']' returned non-zero exit status 1.",
    ),
    "multi-gpu": (
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:272, unhandled cuda error",
        "node:7:7 [1] enqueue.cc:90 NCCL WARN HIP failure 'invalid argument'",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)\nAborted (core dumped)",
        "RuntimeError: HIP error: peer access is not supported between these two devices",
    ),
    "failed-import": (
        "ImportError: DLL load failed while importing _C: Das angegebene Modul wurde nicht gefunden.",
        r'OSError: [WinError 1114] Error loading "D:\env\torch\lib\c10.dll" or one of its dependencies.',
        "ImportError: /env/ext/_C.so: undefined symbol: _ZN3c104impl8GPUTrace",
        "OSError: libmpi.so.40: cannot open shared object file: No such file or directory",
        f"{TRACEBACK}ModuleNotFoundError: No module named 'torch._C._distributed_c10d'",
        "ImportError: cannot import name 'group' from 'torch.distributed'",
        "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'",
        "Process exited with code 0xC0000135",
        "python: /env/libhsa.so: version `ROCR_9' not found (required by /env/libamdhip64.so)",
        raised("rocm_sdk/__init__.py", "KeyError: 'hipdnn'"),
        f"{NODE}got prompt\nModuleNotFoundError: No module named 'sageattention'\nPrompt executed",
    ),
    "assumes-cuda": (
        "OSError: CUDA_HOME environment variable is not set.\nerror: metadata-generation-failed",
        "FileNotFoundError: [Errno 2] No such file or directory: 'nvidia-smi'",
        "pynvml.NVMLError_LibraryNotFound: NVML Shared Library Not Found",
        "ImportError: libcudart.so.12: cannot open shared object file: No such file or directory",
        "ops.cu:3:10: fatal error: 'cuda_runtime.h' file not found\n1 error generated.",
        f"{TRACEBACK}    torch.version.cuda.split()\nAttributeError: 'NoneType' has no 'split'",
    ),
    "failed-install": (
        "ERROR: torch-2.9.0-cp312-cp312-win_amd64.whl is not a supported wheel on this platform.",
        "  × No solution found when resolving dependencies:",
        "ModuleNotFoundError: No module named 'torch'\nerror: subprocess-exited-with-error",
        "attn.hip:40:3: error: use of undeclared identifier 'half2'",
        "ninja: build stopped: subcommand failed.",
        "$ uv sync --extra rocm\n\nerror: Extra `rocm` is not defined",
        "make[2]: *** [all] Error 2",
        "kernel.cpp(12): error C2065: 'x': undeclared identifier",
        "The following packages have unmet dependencies:",
        "clang++: error: clang frontend command failed with exit code 139",
    ),
    "no-gpu": (
        "RuntimeError: No HIP GPUs are available",
        "RuntimeError: Torch is not able to use GPU; add --skip-torch-cuda-test to disable this check",
        "AssertionError: Torch not compiled with CUDA enabled",
        "Is CUDA available: False\nstep 1 loss 0.4",
        ">>> torch.cuda.is_available()\nFalse",
        "RuntimeError: HIP error: invalid device ordinal",
        raised("torch/cuda/__init__.py", "RuntimeError: it did not start", "_lazy_init"),
        "amdgpu 0000:03:00.0: amdgpu: Fatal error during GPU init",
        "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'",
    ),
    "unsupported-operation": (
        "RuntimeError: No available kernel. Aborting execution.",
        "NotImplementedError: No operator found for `memory_efficient_attention_forward` with inputs:",
        "NotImplementedError: \"mul_cuda\" not implemented for 'Float8_e4m3fn'",
        "NotImplementedError: Could not run 'aten::_sparse_add' with arguments from the 'CUDA' backend.",
        "ValueError: marlin quantization is currently not supported in ROCm.",
        "RuntimeError: Device architecture gfx1036 is not supported",
        "KeyError: 'gfx1201'",
    ),
    "silent-exit": (
        TORCHRUN,
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "Requested to load SDXL\n\nC:\\ComfyUI>pause\nPress any key to continue . . .",
    ),
}

SEVERAL = {
    "gpu-memory-fault": f"{NODE}{FAULT}Fatal Python error: Aborted\nAborted (core dumped)\n{TORCHRUN}",
    "gpu-hang": "amdgpu: MES failed to respond to msg=REMOVE_QUEUE\namdgpu: [gfxhub] page fault (src_id:0)",
    "out-of-memory": "RuntimeError: HIP out of memory.\nWatchdog caught collective operation timeout",
    "native-crash": f"[ERROR] Could not init pynvml. NVML Shared Library Not Found\n{NODE}Segmentation fault",
    "library-status": "Ran out of memory, retrying with tiles.\nRuntimeError: miopenStatusBadParm",
    "silent-exit": f"WARNING: Failed to open: libcuda.so.1: cannot open shared object file\n{TORCHRUN}",
    "nan-output": f"{NODE}got prompt\nRuntimeWarning: invalid value encountered in cast\n",
}

NONE = {
    "shapes": SHAPES,
    "shapes in compiled code": raised("torch/_inductor/utils.py", "AssertionError: expected size 3==4"),
    "a library's name in a path": "FileNotFoundError: cannot open /data/miopen/triton/notes.txt",
    "what pip only remarks": "$ pip install a\nERROR: pip's dependency resolver is not exact",
    "shapes under torchrun": SHAPES + TORCHRUN,
    "shapes after a node that did not load": NODE + SHAPES,
    "shapes and a report of the machine": f"{SHAPES}Is CUDA available: False",
    "shapes after the word cuda": f"Using device cuda\nRuntimeError: size mismatch\n{SHAPES}",
    "a node that did not load": f"{NODE}got prompt\n100%|####| 20/20\nPrompt executed in 4 seconds",
    "an optional module": "no module 'xformers'. Processing without\nNo module named 'triton'\nModel loaded",
    "a warning of a module": "a.py:3: UserWarning: Failed to initialize NumPy: No module named 'numpy'",
    "a remark long before the end": "No module named 'triton'\n" + "reading a file\n" * 9,
    "backends": "{'unavailable_reason': 'ImportError: No module named'}\nStarting server",
    "a fallback": "Could not import flash_attn: No module named 'flash_attn', falling back to SDPA",
    "a recovery": "Warning: Ran out of memory when regular VAE decoding, retrying with tiled.\n100%|##| 4/4",
    "source lines": (
        '    except torch.cuda.OutOfMemoryError:\n    raise RuntimeError("HIP error: " + said)\n'
        '    if "out of memory" in str(error):\n│ ❱  47 │   check(miopenStatusBadParm)  │\n'
        "    cuda = torch.version.cuda\nKeyError: 'size'"
    ),
    "a compiler's flags and warnings": (
        "hipcc -DHIP_ERROR_CHECK=1 -Wfatal-errors -DCUDA_HOME=/x -c a.hip\n"
        "a.hip:9:3: warning: ignoring return value of type 'hipError_t'\n"
        "    9 |   if (code == hipErrorOutOfMemory) return;\n1 warning generated.\n-- Could NOT find CUDA"
    ),
    "a list of packages": "nvidia-ml-py 12.5\npynvml 11.5\ntriton 3.4.0\nnanobind 2.1\nexceptiongroup 1.2",
    "settings": "NCCL_ASYNC_ERROR_HANDLING=1\nLaunching with --disable-nan-check\nCUDA_HOME=/opt/rocm",
    "checks that pass": "No NaN detected\nhas NaN: False\nloss: 0.31, info logged\nis nano model: True",
    "words that hold a sign": "a skilled painter, financial loss information, black cat\nstep 3221225477000",
    "a trace of calls": "hipEventQuery: Returned hipErrorNotReady\nhipMalloc: Returned hipSuccess",
    "an interrupt": "^CKeyboardInterrupt\nAborted!\nprocess exited with code 130",
    "a boot": "ACPI Error: AE_NOT_FOUND\namdgpu: ring gfx_0.0.0 uses VM inv eng 0 on hub 0",
    "a finished run": "got prompt\n100%|####| 20/20\nPrompt executed in 4 seconds\nPress any key to continue",
}
