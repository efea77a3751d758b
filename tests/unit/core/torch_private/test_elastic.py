import inspect
from types import SimpleNamespace

import pytest
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import MultiprocessContext, SubprocessContext

from paceline._internal.core.torch_private.elastic import ElasticAgent
from paceline._internal.launch.job import Job
from paceline._internal.launch.rendezvous import Rendezvous


@pytest.fixture
def agent(tmp_path):
    spec = WorkerSpec("default", 1, Rendezvous(Job({})), entrypoint="true", max_restarts=3)
    return ElasticAgent(spec, DefaultLogsSpecs(str(tmp_path)))


@pytest.mark.parametrize(
    "name", ["_rendezvous", "_start_workers", "_monitor_workers", "_stop_workers", "_exit_barrier"]
)
def test_torch_calls_each_overridden_method(name):
    assert name in vars(ElasticAgent)
    required = [
        each.name
        for each in inspect.signature(getattr(LocalElasticAgent, name)).parameters.values()
        if each.default is each.empty
    ]
    inspect.signature(getattr(ElasticAgent, name)).bind(*required)
    assert f"self.{name}(" in inspect.getsource(LocalElasticAgent.__base__)


def test_restarts_and_logs(agent, tmp_path):
    assert (agent.remaining_restarts, agent.has_started_workers) == (3, False)
    before = set(vars(agent))
    agent.forgo_restarts()
    agent.set_logs_specs(DefaultLogsSpecs(str(tmp_path)))
    assert agent.remaining_restarts == 0
    assert set(vars(agent)) == before


def test_exit_codes_of_both_kinds_of_worker(agent, tmp_path):
    """The contexts are torch's. Their processes are doubles, since a unit test starts none."""
    common = {"name": "default", "args": {0: ()}, "envs": {0: {}}, "logs_specs": DefaultLogsSpecs(str(tmp_path))}
    agent._pcontext = SubprocessContext(entrypoint="true", **common)
    agent._pcontext.subprocess_handlers[0] = SimpleNamespace(proc=SimpleNamespace(poll=lambda: 3))
    assert agent.exit_code_reader(0)() == 3
    agent._pcontext = MultiprocessContext(entrypoint=print, start_method="fork", **common)
    assert agent._pcontext._pc is None
    agent._pcontext._pc = SimpleNamespace(processes=[SimpleNamespace(exitcode=4)])
    assert agent.exit_code_reader(0)() == 4
