"""Each way of running a model, against the float64 oracle."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from oracle import Net, conditioned, episode, gradients, reference_copy, trained
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from mate_plugin import Task, wrap_backbone


def run(net, images, task):
    return net(images, task=task)


def two_episodes_then_backward(net, call, episodes):
    outputs = [call(net, query, net.embed_task(support, y)) for support, y, query in episodes]
    sum(output.sin().sum() for output in outputs).backward()
    return outputs, gradients(net)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("tasks", "size"), [(1, 8), (3, 8), (2, 32)])  # each of FiLM's paths
def test_outputs_and_gradients_with_checkpointing(reentrant, frozen, tasks, size):
    net = trained(Net(reentrant), freeze_backbone=frozen)
    oracle, episodes = reference_copy(net), [episode(tasks, size), episode(tasks, size)]
    expected = two_episodes_then_backward(oracle, conditioned, episodes)
    assert_close(two_episodes_then_backward(net, run, episodes), expected)
    if reentrant is None:
        assert_close(net.state_dict(), oracle.state_dict())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoints_on_a_frozen_backbone_whose_early_layers_are_plain():
    net = trained(Net(True), freeze_backbone=True, include="blocks.1")
    oracle, episodes = reference_copy(net), [episode(2)]
    assert_close(*(two_episodes_then_backward(n, run, episodes) for n in (net, oracle)))


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(training, size):
    net, (support, labels, query) = trained().train(training), episode(2, size)
    results = []
    for model, call in ((net, run), (reference_copy(net), conditioned)):
        loss = call(model, query, model.embed_task(support, labels)).sin().sum()
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        results.append(gradients(model))
    assert_close(*results)


def test_a_layer_under_no_grad_is_reported():
    class Stubborn(Net):
        def forward_features(self, x):
            with torch.no_grad():
                x = self.bn(self.stem(x))
            return self.blocks[0](x)

    net, (support, labels, query) = trained(Stubborn()), episode()
    with pytest.raises(RuntimeError, match=r"exclude=\['bn'\]"):
        net(query, support_images=support, support_labels=labels).query.sum().backward()


def test_two_threads_inside_the_backbone_at_once():
    net, episodes = trained().eval(), [episode(1), episode(1)]
    tasks = [net.embed_task(support, labels) for support, labels, _ in episodes]
    queries = [query for _, _, query in episodes]
    expected = list(map(partial(conditioned, net), queries, tasks))
    barrier = threading.Barrier(2, timeout=30)
    net.blocks[0].conv.register_forward_hook(lambda _, args, out: out + 0 * barrier.wait())
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(partial(run, net), queries, tasks)), expected)


def test_an_exception_leaves_nothing_behind():
    net, (support, labels, query) = trained().eval(), episode(1)
    before, task = net(query, task=None), net.embed_task(support, labels)
    with net.blocks[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        net(query, task=task)
    assert torch.equal(net(query, task=None), before)
    assert_close(net(query, task=task), conditioned(net, query, task))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    net, (support, labels, query) = trained(), episode(2, 32)
    oracle = reference_copy(net)
    with mode():
        found = net(query, task=net.embed_task(support, labels))
        assert_close(found, conditioned(oracle, query, oracle.embed_task(support, labels)))
    net(query, support_images=support, support_labels=labels).query.sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("tasks", "size"), [(1, 8), (3, 8), (2, 32)])
def test_autocast_and_channels_last(autocast, layout, tasks, size):
    net = trained(dtype=torch.float32).to(memory_format=layout)
    oracle, query = reference_copy(net), episode(tasks, size)[2]
    task = Task(torch.randn(tasks, 24))
    seen = []
    net.blocks[1].bn.register_forward_hook(lambda module, args, out: seen.append(out))
    with torch.autocast("cpu", enabled=autocast):
        found = net(query.float(), task=task)
    expected = conditioned(oracle, query, task.to(torch.float64))
    assert (found - expected).norm() < (2e-2 if autocast else 1e-5) * expected.norm()
    assert seen[0].is_contiguous(memory_format=layout)
    assert seen[0].dtype == (torch.bfloat16 if autocast else torch.float32)
    found.square().sum().backward()
    expected.square().sum().backward()
    slope, exact = net.stem.weight.grad, oracle.stem.weight.grad
    assert (slope - exact).norm() < (0.2 if autocast else 1e-3) * exact.norm()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_after_a_step_stand_alone(clone):
    net, (support, labels, query) = trained(), episode(2)
    net(query, support_images=support, support_labels=labels).query.sum().backward()
    torch.optim.SGD(net.parameters(), lr=1e-3).step()
    task = net.eval().embed_task(support, labels).detach()
    twin, expected = clone(net), conditioned(net, query, task)
    for parameter in net.parameters():
        parameter.data.zero_()
    assert_close(twin(query, task=task), expected)
    assert next(iter(twin.mate.film.norms.values())).first is twin.bn


def test_an_average_of_the_weights():
    net, (support, labels, query) = trained().eval(), episode(2)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    other, halfway = trained().eval(), copy.deepcopy(net)
    average.update_parameters(net)
    average.update_parameters(other)
    halfway.load_state_dict(
        {k: (v + other.state_dict()[k]) / 2 for k, v in net.state_dict().items()}
    )
    found = average(query, support_images=support, support_labels=labels).query
    assert_close(found, conditioned(halfway, query, halfway.embed_task(support, labels)))


def test_sync_batch_norm_conversion():
    net, (support, labels, query) = trained(), episode(2)
    oracle, net = reference_copy(net), nn.SyncBatchNorm.convert_sync_batchnorm(net)
    assert sum(isinstance(m, nn.SyncBatchNorm) for m in net.modules()) == 3
    assert all(type(dual.second) is nn.SyncBatchNorm for dual in net.mate.film.norms.values())
    assert net.state_dict().keys() == oracle.state_dict().keys()
    found = net(query, task=net.embed_task(support, labels))
    assert_close(found, conditioned(oracle, query, oracle.embed_task(support, labels)))


def test_functional_call():
    net, other, (support, labels, query) = trained().eval(), trained().eval(), episode(2)
    other.gain.data.fill_(2)
    task = other.embed_task(support, labels)
    found = torch.func.functional_call(net, other.state_dict(), query, {"task": task})
    assert_close(found, conditioned(other, query, task))
    assert isinstance(net.gain, nn.Parameter) and net.gain == 1


def summed_gradients(nets):
    each = [gradients(net) for net in nets]
    return {name: sum(one[name] for one in each) for name in each[0]}


@pytest.mark.parametrize("training", [False, True])
def test_data_parallel_replicas(monkeypatch, training):
    """DataParallel's own replicate, threads and gather, with the CPU standing in for two GPUs."""
    import importlib

    replicating = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(
        replicating,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach=False: [[t.clone() for t in tensors] for _ in devices],
    )
    net, (support, labels, query) = trained().train(training), episode(2)
    oracles, replicas = [reference_copy(net) for _ in range(2)], replicating.replicate(net, [0, 1])

    def share(t):
        chunk = slice(t, t + 1)
        return replicas[t](
            query[chunk], support_images=support[chunk], support_labels=labels[chunk]
        )

    with ThreadPoolExecutor(2) as pool:
        found = torch.cat([result.query for result in pool.map(share, range(2))])
    shares = zip(oracles, support.split(1), labels.split(1), query.split(1), strict=True)
    expected = torch.cat([conditioned(o, q, o.embed_task(s, y)) for o, s, y, q in shares])
    found.sum().backward()
    expected.sum().backward()
    assert_close((found, gradients(net)), (expected, summed_gradients(oracles)))
    with pytest.raises(ValueError, match="leading task axis"):
        replicas[0](query[0], support_images=support[0], support_labels=labels[0])


def _one_of_two_processes(rank, folder, frozen, training):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    net, episodes = trained(freeze_backbone=frozen).train(training), [episode(2), episode(2)]
    oracles, parallel = (
        [reference_copy(net) for _ in episodes],
        nn.parallel.DistributedDataParallel(net),
    )
    for _ in range(2):  # the second step fails if the first left a parameter unused
        net.zero_grad()
        support, labels, query = episodes[rank]
        result = parallel(query, support_images=support, support_labels=labels)
        (result.query.sin().sum() + net.film_penalty(result.task, 1.0)).backward()
    for oracle, (support, labels, query) in zip(oracles, episodes, strict=True):
        task = oracle.embed_task(support, labels)
        loss = conditioned(oracle, query, task).sin().sum() + oracle.film_penalty(task, 1.0)
        (loss / 2).backward()
    assert_close(gradients(net), summed_gradients(oracles))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("frozen", "training"), [(False, False), (False, True), (True, True)])
def test_two_processes_with_default_settings(tmp_path, frozen, training):
    torch.multiprocessing.spawn(_one_of_two_processes, (tmp_path, frozen, training), nprocs=2)


@pytest.mark.parametrize("tasks", [1, 2])
def test_pass_2_compiles_to_one_graph(tasks):
    torch.compiler.reset()
    net = trained()
    one_graph = torch.__version__ >= "2.14"  # earlier compilers cannot follow the view
    oracle, compiled = (
        reference_copy(net),
        torch.compile(net, fullgraph=one_graph, backend="aot_eager"),
    )
    episodes = [episode(tasks), episode(tasks)]
    found = two_episodes_then_backward(net, lambda _, x, task: compiled(x, task=task), episodes)
    assert_close(found, two_episodes_then_backward(oracle, conditioned, episodes))


@pytest.mark.parametrize("reentrant", [None, False])
def test_a_whole_episode_compiles(reentrant):
    torch.compiler.reset()
    net, (support, labels, query) = trained(Net(reentrant)), episode(2)
    oracle = reference_copy(net)
    compiled = torch.compile(net, backend="aot_eager")
    found = compiled(query, support_images=support, support_labels=labels).query
    found.sin().sum().backward()
    expected = two_episodes_then_backward(oracle, conditioned, [(support, labels, query)])
    assert_close(([found], gradients(net)), expected)


class Indirect(Net):
    """Reaches its blocks other than as children."""

    def __init__(self, how):
        super().__init__()
        first, second = self.blocks
        self.steps = {
            "list": [first, second],
            "methods": (first.forward, partial(second.__call__)),
            "closure": [lambda x: first(x), second],
        }[how]

    def forward_features(self, x):
        return self.steps[1](self.steps[0](self.bn(self.stem(x)).relu()))


@pytest.mark.parametrize("how", ["list", "methods"])
def test_blocks_held_outside_the_module_tree_are_followed(how):
    net, (support, labels, query) = trained(Indirect(how)).eval(), episode(2)
    task = net.embed_task(support, labels)
    assert_close(net(query, task=task), conditioned(net, query, task))


def test_a_closure_is_refused_when_wrapping():
    with pytest.raises(RuntimeError, match=r"never reached 'blocks\.0\.bn'"):
        trained(Indirect("closure"))


@pytest.mark.parametrize("training", [True, False])
def test_a_bypass_added_later_is_refused(training):
    net, (support, labels, query) = trained().train(training), episode()
    task, original = net.embed_task(support, labels), net.blocks[0].forward
    net.blocks[0].forward = lambda x: original(x)
    with pytest.raises(RuntimeError, match=r"never reached 'blocks\.0\.bn'"):
        net(query, task=task)
    net.blocks[0] = torch.compile(net.blocks[0])
    with pytest.raises(RuntimeError, match="compile the wrapped model"):
        net(query, task=task)
    with pytest.raises(ValueError, match=r"'blocks\.0' is compiled"):
        wrap_backbone(net.unwrap(), query)
