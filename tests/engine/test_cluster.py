"""A real Ray cluster of two nodes on this machine."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import rocmlab
from tests.faults import before_batch_norm
from tests.rocm.pretend import rocm_fixture  # noqa: F401
from tests.waiting import running, until

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}


@pytest.fixture
def start_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # every address is the loopback one
    for home in ("HOME", "USERPROFILE"):  # Ray keeps a token there
        monkeypatch.setenv(home, str(tmp_path))
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    # The head's API server asks cloud metadata addresses where it runs, even with usage statistics off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
    head = {**NODE, "include_dashboard": False}
    return lambda: cluster_utils.Cluster(initialize_head=True, head_node_args=head)


def test_a_sweep_is_split_and_survives_a_killed_node(start_cluster, plant, tmp_path):
    go = tmp_path / "go"
    plant(before_batch_norm(f"""
        if x.dtype == torch.float64:
            open({str(tmp_path)!r} + '/waiting-%d' % os.getpid(), 'w').close()
            while not os.path.exists({str(go)!r}): time.sleep(0.05)
    """))  # fmt: skip

    def held():
        return [int(path.name.removeprefix("waiting-")) for path in tmp_path.glob("waiting-*")]

    cluster = start_cluster()
    try:
        second = cluster.add_node(**NODE)

        def kill_when_both_are_busy():
            try:
                until(lambda: len(held()) == 2, seconds=120)
                cluster.remove_node(second, allow_graceful=False)
                # An actor outlives its node by a second or so, which is enough to finish a small sweep.
                until(lambda: sum(map(running, held())) == 1)
            finally:
                go.touch()

        axes = {"shape": "2x3x4", "dtype": "float32,float64", "seed": range(4), "timing": False}
        with ThreadPoolExecutor(1) as thread:
            killing = thread.submit(kill_when_both_are_busy)
            run = rocmlab.run("batchnorm", ray=cluster.address, out=tmp_path / "run", **axes)
            killing.result()
    finally:
        cluster.shutdown()
    saved = rocmlab.load(tmp_path / "run")
    assert [result.verdict for result in saved.results] == ["pass"] * 8
    assert {result.machine for result in saved.results} == {"node1/cpu", "node2/cpu"}
    assert [machine.name for machine in saved.machines] == ["node1/cpu", "node2/cpu"]
    (note,) = run.notes
    assert "Lost node" in note


def test_a_gpu_that_ray_misses_is_not_passed_over_for_the_cpu(start_cluster, rocm):
    cluster = start_cluster()
    try:
        with pytest.raises(rocmlab.LabError, match=r"1 GPU.* on node1.*ray start --num-gpus 1.*--device cpu"):
            rocmlab.run("batchnorm", ray=cluster.address, shape="2x3x4", timing=False)
    finally:
        cluster.shutdown()


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(rocmlab.LabError, match="cannot reach a Ray cluster"):
            rocmlab.run("batchnorm", ray=f"127.0.0.1:{closed.getsockname()[1]}")
