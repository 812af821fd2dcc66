import pytest

from rocmlab.ops.eig.checks import COMPILE, VMAP
from rocmlab.studies.eig import SKIP_CONDITION

RAISES = """
def eig(a):
    raise RuntimeError({!r})
torch.linalg.eig = eig
"""
NO_MAGMA = "Calling torch.linalg.eig with MAGMA requires compiling PyTorch with MAGMA."


def test_both_checks_pass_and_leave_the_users_cache_alone(check, tmp_path):
    cache = tmp_path / "cache"
    fault = f"import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = {str(cache)!r}"
    vmapped, compiled = check("eig_checks", test=[VMAP, COMPILE], fault=fault).results
    assert vmapped.verdict == "pass"
    assert not cache.exists()
    if compiled.verdict == "unsupported":
        pytest.skip(compiled.message)
    assert compiled.verdict == "pass"
    assert compiled.checks[0].note == "(1, 5) compiled, (1, 5) eager"


def test_other_strides_and_a_plain_tuple_are_wrong(check):
    fault = """
    vmap = torch.vmap
    torch.vmap = lambda f: lambda a: tuple(vmap(f)(a))
    torch.compile = lambda f, **options: lambda a: [t.contiguous() for t in f(a)]
    """
    run = check("eig_checks", test=[VMAP, COMPILE], fault=fault)
    assert [result.failed_checks for result in run.results] == [("return_type",), ("strides",)]


def test_a_missing_compiler_is_unsupported(check, tmp_path):
    # eig alone may need no generated kernel, so the fault adds an operation that does.
    fault = f"""
    import os
    os.environ["CXX"] = {str(tmp_path / "no-compiler")!r}
    compile = torch.compile
    torch.compile = lambda f, **options: compile(lambda a: f(a + 1), **options)
    """
    (result,) = check("eig_checks", test=COMPILE, fault=fault).results
    assert result.verdict == "unsupported"
    assert "torch.compile cannot run here" in result.message


def test_a_missing_library_is_unsupported(check):
    run = check("eig_checks", test=[VMAP, COMPILE], fault=RAISES.format(NO_MAGMA))
    assert [result.verdict for result in run.results] == ["unsupported"] * 2


@pytest.mark.parametrize(
    ("fault", "skipped"), [("", 0), (RAISES.format(NO_MAGMA), 1), (RAISES.format("HIP error"), 0)]
)
def test_the_skip_condition_suits_a_plain_test_class(check, fault, skipped):
    use = f"""
class Plain(unittest.TestCase):
    @needs_eig
    def test(self):
        pass
assert len(Plain("test").run().skipped) == {skipped}
assert eig_works("cuda") <= torch.cuda.is_available()
"""
    on_cpu = SKIP_CONDITION.replace('device="cuda"', 'device="cpu"')
    (result,) = check("batchnorm", shape="2x2", fault=fault + on_cpu + use).results
    assert result.verdict == "pass", result.log
