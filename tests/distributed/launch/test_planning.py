"""From a command line to a job, without starting anything."""

import sys

import pytest

from paceline._internal.cli.main import main
from paceline._internal.core.config_file import default_config_path, write_config
from paceline._internal.core.errors import SettingError
from paceline._internal.core.resources import usable_cores
from paceline._internal.launch import hardware, planning
from paceline._internal.runtime.environments.detect import RankInfo, detect_rank, detect_task, first_slurm_host
from tests.support.harness import run
from tests.support.launching import plan

pytestmark = pytest.mark.usefixtures("own_home")

TWO_MACHINES = ("--cpu", "--num_machines", "2", "--main_process_ip", "node1")


@pytest.fixture
def four_gpus(monkeypatch):
    """A double, since the tests run without GPUs."""
    monkeypatch.setattr(hardware, "find_accelerators", lambda: ("cuda", 4))


@pytest.fixture
def slurm(monkeypatch):
    def step(tasks, nodes, rank, layout):
        values = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "PROCID": rank, "STEP_TASKS_PER_NODE": layout}
        values |= {"LOCALID": 0, "NODEID": 1, "STEP_ID": 0, "JOB_ID": 7, "STEP_NODELIST": "gpu[03-07,11]"}
        for name, value in values.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return step


def command_line(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, words)])
    return stop.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--num_proceses", "2", __file__], "There is no flag --num_proceses. Did you mean --num_processes?"),
        (["--cpu"], "required: training_script"),
        (["missing.py"], "There is no script missing.py"),
        (["--mixed_precision", "fp61", __file__], "must be one of no, fp8, fp16, bf16"),
        (["--num_processes", "0", __file__], "a whole number of at least 1"),
        (["--num_processes", "8", __file__], "8 processes on the 4 accelerators"),
        (["--gpu_ids", "0,4", __file__], "beyond the 4 that this node has"),
        (["--cpu", "--multi_gpu", __file__], "contradicts"),
        (["--config_file", "missing.yaml", __file__], "Cannot read the config file missing.yaml"),
        (["--megatron-lm-tp-degree", "2", __file__], "ParallelismConfig"),
        (["--aws_secret_access_key=hush", __file__], "SageMaker"),
        (["--num_machines", "2", __file__], "Pass --main_process_ip"),
        (["--num_machines", "4:2", __file__], "a range such as 2:4"),
        ([*TWO_MACHINES, __file__], "Pass --machine_rank 0 on node1"),
        ([*TWO_MACHINES, "--machine_rank", "2", __file__], "numbered from 0"),
        ([*TWO_MACHINES, "--machine_rank", "0", "--num_processes", "3", __file__], "make it a multiple"),
        (["--rdzv_conf", "join_timout=3", __file__], "Did you mean join_timeout."),
        (["--end_on_stall", "--stall_timeout", "0", __file__], "turns the watchdog off"),
    ],
)
def test_a_bad_command_gets_a_short_message(capsys, four_gpus, words, message):
    code, output = command_line(capsys, "launch", "--dry_run", *words)
    assert code == 2 and message in output
    assert len(output.splitlines()) <= 2 and "hush" not in output


def test_every_flag_of_accelerate_is_known_or_refused_with_a_reason(capsys):
    from accelerate.commands.launch import launch_command_parser as reference

    from paceline.commands.launch import launch_command_parser

    assert not reference.__module__.startswith("paceline")
    parser, refused = launch_command_parser(), set()
    for action in reference()._actions:
        for flag in set(action.option_strings) - {"-h", "--help"}:
            try:
                parsed = parser.parse_args([flag, *["1"] * (action.nargs != 0), "script.py"])
                assert parsed.training_script == "script.py"
                assert any(value in (True, "1", ["1"]) for value in vars(parsed).values()), flag
            except SystemExit:
                assert "is not supported. " in capsys.readouterr().err, flag
                refused.add(flag[2:].replace("-", "_").partition("_")[0])
    assert refused == {"aws", "downcast", "megatron", "use", "vm"}


@pytest.mark.parametrize("arguments", [["--", "-x"], ["--cpu", "-m", "--help", "--num-processes=9", ""], ["a b", "--"]])
def test_the_scripts_arguments_are_untouched(capsys, arguments):
    assert plan("--cpu", "--num-processes=2", "-t3", __file__, *arguments).command[3:] == arguments
    assert command_line(capsys, "launch", "--dry_run", "--cpu", __file__, *arguments)[0] == 0


def test_dry_run_shows_each_source_and_the_command(capsys, monkeypatch):
    write_config({"use_cpu": True, "mixed_precision": "fp16", "num_processes": 3}, default_config_path())
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    code, output = command_line(capsys, "launch", "--dry_run", "--num_processes", 2, "-m", "train", "a b")
    monkeypatch.undo()
    words = " ".join(output.split())
    assert code == 0
    assert "num_processes 2 (from the flag --num_processes)" in words
    assert "mixed_precision bf16 (from the environment variable ACCELERATE_MIXED_PRECISION)" in words
    assert "default_config.yaml, line 3)" in words and "max_restarts=0" in words
    assert output.endswith(f"Command: {sys.executable} -u -m train 'a b'\n")


def test_help_is_grouped_and_loads_no_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += "from paceline._internal.cli.main import main; main()"
    output = run(sys.executable, "-c", code, "launch", "--help").stdout
    assert output.index("Hardware:") < output.index("Several nodes:") < output.index("FSDP:")
    assert output.endswith("False\n")


def test_a_flag_replaces_the_files_strategy(four_gpus):
    write_config({"distributed_type": "DEEPSPEED", "use_cpu": True}, default_config_path())
    assert "ACCELERATE_USE_DEEPSPEED" not in plan("--use_fsdp", __file__).environment
    job = plan("--multi_gpu", __file__)
    assert job.processes == 4 and job.environment["ACCELERATE_USE_CPU"] == "false"


@pytest.mark.parametrize(
    ("inherited", "wanted", "shown"),
    [
        (None, "1,3", "1,3"),
        ("4,5,6,7", "5,7", "5,7"),
        ("4,5,6,7", "0,1", "4,5"),
        ("GPU-a,GPU-b,GPU-c,GPU-d", "2", "GPU-c"),
    ],
)
def test_gpu_ids_stay_within_an_inherited_mask(four_gpus, monkeypatch, inherited, wanted, shown):
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
        with pytest.raises(SettingError, match=f"CUDA_VISIBLE_DEVICES={inherited} offers"):
            plan("--gpu_ids", "8", __file__)
    job = plan("--gpu_ids", wanted, __file__)
    assert (job.environment["CUDA_VISIBLE_DEVICES"], job.processes) == (shown, len(shown.split(",")))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 32),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "650000 100000"}, 6),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_cores_are_divided_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(planning, "usable_cores", lambda: 16)
    assert plan("--cpu", "--num_processes", 3, __file__).environment["OMP_NUM_THREADS"] == "5"
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert plan("--cpu", "--num_processes", 3, __file__).environment["OMP_NUM_THREADS"] == "7"
    assert plan("--cpu", "--num_cpu_threads_per_process", 2, __file__).environment["OMP_NUM_THREADS"] == "2"


def test_the_rendezvous_options_of_common_slurm_scripts_work():
    config = plan(
        "--cpu", "--num_machines", 2, "--rdzv_conf", "rdzv_backend=c10d,rdzv_endpoint=n1:6000", __file__
    ).rendezvous
    assert (config.address, config.port, config.is_host) == ("n1", 6000, None)


@pytest.mark.parametrize(("hosts", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("r[1-2]n[08,10-12]-ib,z", "r1n08-ib")])
def test_slurms_host_lists(hosts, first):
    assert first_slurm_host(hosts) == first


def test_one_slurm_task_per_node_makes_a_job_of_several_nodes(slurm, four_gpus):
    slurm(tasks=3, nodes=3, rank=1, layout="1(x3)")
    write_config(
        {"distributed_type": "MULTI_GPU", "num_machines": 1, "machine_rank": 0, "num_processes": 4},
        default_config_path(),
    )
    job = plan(__file__)
    assert (job.processes, job.rendezvous.max_nodes, job.rendezvous.node_rank, job.rendezvous.address) == (
        4,
        3,
        1,
        "gpu03",
    )
    assert plan("--num_machines", 1, "--num_processes", 1, __file__).environment["WORLD_SIZE"] == "1"


def test_several_slurm_tasks_per_node_are_the_ranks(slurm, monkeypatch):
    slurm(tasks=7, nodes=3, rank=3, layout="3,2(x2)")
    assert detect_rank() == RankInfo(3, 7, 0, launched=True) and detect_task().local_size == 2
    assert plan("--cpu", __file__).started_by == "srun"
    with pytest.raises(SettingError, match="ntasks-per-node=1"):
        plan("--cpu", "--num_processes", 2, __file__)
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert detect_rank() == RankInfo()
